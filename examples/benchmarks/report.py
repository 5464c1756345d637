"""Tables and a plot from the rows that `speed` measures."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from examples.benchmarks import solvers
from examples.benchmarks.solvers import FISTA, NO_METRIC, OPTAX, OURS, PAPER, SCIPY, SWEEP

Row = dict[str, Any]


def table(header: Iterable[str], lines: Iterable[Iterable[Any]]) -> str:
    header = list(header)
    return (
        "\n".join(
            "| " + " | ".join(map(str, line)) + " |"
            for line in (header, ["---"] * len(header), *lines)
        )
        + "\n"
    )


def number(value: float | None, scale: float = 1) -> str:
    if value is None:
        return "–"
    return f"{value * scale:,.0f}" if value * scale >= 100 else f"{value * scale:.3g}"


def times(ratio: float | None) -> str:
    return "–" if ratio is None else f"{ratio:.2f}×"


def geometric_mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value]
    return float(np.exp(np.mean(np.log(known)))) if known else None


def _get(row: Row, solver: str, field: str = "seconds") -> float | None:
    return row["results"].get(solver, {}).get(field)


def _ratio(row: Row, top: str, bottom: str, field: str = "seconds") -> float | None:
    above, below = _get(row, top, field), _get(row, bottom, field)
    return above / below if above and below else None


def _fastest_peer(row: Row) -> str:
    peers = [name for name in row["results"] if name not in solvers.NOT_PEERS and _get(row, name)]
    return min(peers, key=lambda name: _get(row, name), default="none")


def speedup(row: Row, ours: str = OURS) -> float | None:
    """The fastest peer's time over ours. None if we, or all peers, missed the gap."""
    return _ratio(row, _fastest_peer(row), ours)


def _summary(rows: list[Row]) -> str:
    lines = []
    for group, dtype in dict.fromkeys((row["group"], row["dtype"]) for row in rows):
        chosen = [row for row in rows if (row["group"], row["dtype"]) == (group, dtype)]
        ratios = [ratio for ratio in map(speedup, chosen) if ratio]
        parts = [
            [speedup(row) for row in chosen if row["held_out"] is held] for held in (False, True)
        ]
        means = [times(geometric_mean(part)) for part in (ratios, *parts)]
        lines.append(
            [
                group,
                dtype,
                *means,
                times(min(ratios, default=None)),
                f"{sum(r < 1 for r in ratios)} of {len(ratios)}",
                times(geometric_mean(speedup(row, solvers.BY_GRADIENT) for row in chosen)),
            ]
        )
    return table(
        ["Group", "dtype", "All", "Tuned on", "Held out", "Worst", "Losses", "All, by `gtol`"],
        sorted(lines, key=lambda line: line[1], reverse=True),
    )


def _other_ratios(rows: list[Row]) -> str:
    def with_products(row: Row) -> float | None:
        ratio = _ratio(row, OURS, SCIPY, "evals")
        return ratio and ratio * (1 + _get(row, OURS, "hvps") / _get(row, OURS, "evals"))

    measures: dict[str, Callable[[Row], float | None]] = {
        "Our evaluations over L-BFGS-B's": lambda row: _ratio(row, OURS, SCIPY, "evals"),
        "The same, with each Hessian-vector product as an evaluation": with_products,
        "No metric: its evaluations over the paper variant's": lambda row: _ratio(
            row, NO_METRIC, PAPER, "evals"
        ),
        "No metric: JAXopt's accelerated GD's time over its": lambda row: _ratio(
            row, FISTA, NO_METRIC
        ),
        "Our trace and compile time over `optax.lbfgs`'s": lambda row: _ratio(
            row, OURS, OPTAX, "compile_seconds"
        ),
        "Our program's kernels over `optax.lbfgs`'s": lambda row: _ratio(
            row, OURS, OPTAX, "kernels"
        ),
        "Our peak memory over `optax.lbfgs`'s": lambda row: _ratio(row, OURS, OPTAX, "megabytes"),
        "Our `vmap`'s time over `sweep`'s": lambda row: _ratio(row, OURS, SWEEP),
    }
    smooth = [row for row in rows if row["group"] in ("small", "large", "batch")]
    found = {
        name: [value for value in map(measure, smooth) if value]
        for name, measure in measures.items()
    }
    lines = [
        [name, times(geometric_mean(values)), len(values)]
        for name, values in found.items()
        if values
    ]
    return table(["Ratio", "Geometric mean", "Cases where both finish"], lines)


def _details(rows: list[Row], group: str) -> str:
    chosen = [row for row in rows if row["group"] == group]
    first = [row for row in chosen if row["dtype"] == chosen[0]["dtype"]]
    extras = [
        name for name in solvers.NOT_PEERS[1:] if any(name in row["results"] for row in first)
    ]
    dtypes = list(dict.fromkeys(row["dtype"] for row in chosen))
    ratios = {(row["name"], row["dtype"]): speedup(row) for row in chosen}

    def line(row: Row) -> list[str]:
        peer = _fastest_peer(row)
        return [
            row["name"] + " †" * row["held_out"],
            f"{row['size']:,}",
            number(_get(row, OURS), 1e3),
            f"{number(_get(row, OURS, 'evals'))} + {number(_get(row, OURS, 'hvps'))}",
            "{compile_seconds:.1f} s, {megabytes:.2f} MB".format(**row["results"][OURS]),
            "{step_kernels}, {kernels}".format(**row["results"][OURS]),
            f"{peer}: {number(_get(row, peer), 1e3)} ({number(_get(row, peer, 'evals'))})",
            *(times(ratios.get((row["name"], dtype))) for dtype in dtypes),
            *(
                f"{number(_get(row, name), 1e3)} ({number(_get(row, name, 'evals'))})"
                for name in extras
            ),
        ]

    header = [
        "Problem",
        "Unknowns",
        "Ours, ms",
        "Evaluations + products",
        "Compile, memory",
        "Kernels: step, program",
        "Fastest peer",
    ]
    return f"### {group.capitalize()}\n\n" + table(
        [*header, *dtypes, *extras], map(line, first)
    ).replace("– (–)", "–")


def tables(rows: list[Row]) -> str:
    groups = dict.fromkeys(row["group"] for row in rows)
    return "\n".join(
        [_summary(rows), _other_ratios(rows), *(_details(rows, group) for group in groups)]
    )


def plot(rows: list[Row], path: Path) -> None:
    groups = list(dict.fromkeys(row["group"] for row in rows))
    figure, axis = plt.subplots(figsize=(8, 1.3 + 0.5 * len(groups)), layout="constrained")
    for dtype, shift, colour in (("float64", -0.15, "C0"), ("float32", 0.15, "C1")):
        for held_out, face in ((False, colour), (True, "none")):
            chosen = [
                row
                for row in rows
                if (row["dtype"], row["held_out"]) == (dtype, held_out) and speedup(row)
            ]
            if chosen:
                heights = [groups.index(row["group"]) + shift for row in chosen]
                label = dtype + ", held out" * held_out
                axis.scatter(
                    list(map(speedup, chosen)),
                    heights,
                    facecolors=face,
                    edgecolors=colour,
                    label=label,
                )
    axis.axvline(1, color="black", lw=1)
    axis.set_xscale("log", base=2)
    axis.xaxis.set_major_formatter("{x:g}×")
    axis.set_yticks(range(len(groups)), groups)
    axis.set(
        xlabel="fastest peer's time / ours (right of the line, we win)",
        ylim=(len(groups) - 0.5, -0.5),
    )
    axis.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
