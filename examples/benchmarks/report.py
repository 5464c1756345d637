"""Tables and a plot from the rows that `speed` measures."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from examples.benchmarks.reference import TOL
from examples.benchmarks.solvers import BY_GRADIENT, OPTAX, OURS, SWEEP

Row = dict[str, Any]
RACES = {
    "Small, defaults": ("small", OURS),
    "Large, defaults": ("large", OURS),
    "Small, by `gtol`": ("small", BY_GRADIENT),
    "Large, by `gtol`": ("large", BY_GRADIENT),
    "`jax.vmap(minimize)`": ("batch", OURS),
    "`sweep`": ("batch", SWEEP),
    "Bounds and L1": ("penalised", OURS),
}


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


def _peer(row: Row, ours: str) -> Row | None:
    return row["peers"].get("gap" if ours == BY_GRADIENT else "error")


def outcome(row: Row, ours: str = OURS) -> str:
    """A failure is excused only if no solver came within `tol` in this dtype."""
    run, tol = row["ours"].get(ours), TOL[row["dtype"]]
    if run is None:
        return "failed"
    if run["success"] or ours == BY_GRADIENT:
        return "solved" if run["error"] <= 10 * tol or ours == BY_GRADIENT else "wrong"
    return "unresolvable" if row["loosened"] > 1 and run["error"] > tol else "failed"


def speedup(row: Row, ours: str = OURS) -> float | None:
    """The fastest peer's time over ours, if both finished."""
    peer = _peer(row, ours)
    if peer is None or outcome(row, ours) != "solved":
        return None
    return peer["seconds"] / row["ours"][ours]["seconds"]


def cell(row: Row, ours: str = OURS) -> str:
    if outcome(row, ours) != "solved":
        return outcome(row, ours)
    return times(speedup(row, ours)) + " ‡" * (row["loosened"] > 1 and ours != BY_GRADIENT)


def _summary(rows: list[Row]) -> str:
    lines = []
    for dtype in dict.fromkeys(row["dtype"] for row in rows):
        for title, (group, ours) in RACES.items():
            chosen = [row for row in rows if (row["group"], row["dtype"]) == (group, dtype)]
            counted = [row for row in chosen if outcome(row, ours) != "unresolvable"]
            ratios = [ratio for row in counted if (ratio := speedup(row, ours))]
            parts = [[speedup(r, ours) for r in counted if r["held_out"] == h] for h in (1, 0)]
            failures = sum(outcome(row, ours) != "solved" for row in counted)
            losses = f"{sum(ratio < 1 for ratio in ratios) + failures} of {len(counted)}"
            means = [times(geometric_mean(part)) for part in (*parts, ratios)]
            if ratios:
                lines.append([title, dtype, *means, times(min(ratios)), losses, failures])
    header = ["Race", "dtype", "Held out", "Tuned on", "All", "Worst", "Losses", "Failures"]
    return table(header, lines)


def _programs(rows: list[Row]) -> str:
    def first_call(row: Row, solver: str, run: Row) -> float:
        return row["programs"][solver].get("compile_seconds", 0) + run["seconds"]

    def over_optax(field: str, ours: str) -> list[float]:
        programs = (row["programs"] for row in rows if {OPTAX, ours} <= set(row["programs"]))
        return [program[ours][field] / program[OPTAX][field] for program in programs]

    def calls(ours: str) -> list[float]:
        pairs = [(r, _peer(r, ours)) for r in rows if speedup(r, ours) and OPTAX in r["programs"]]
        return [
            first_call(row, ours, row["ours"][ours]) / first_call(row, peer["solver"], peer)
            for row, peer in pairs
            if row["programs"][peer["solver"]]
        ]

    measures: dict[str, Callable[[str], list[float]]] = {
        "Trace and compile, over `optax.lbfgs`'s": functools.partial(over_optax, "compile_seconds"),
        "Kernels in the program, over its": functools.partial(over_optax, "kernels"),
        "Peak memory, over its": functools.partial(over_optax, "megabytes"),
        "A first call, over that of the fastest JAX peer": calls,
    }
    lines = (
        [name, *(times(geometric_mean(measure(ours))) for ours in (OURS, BY_GRADIENT))]
        for name, measure in measures.items()
    )
    return table(["Ours, by geometric mean", "Defaults", "By `gtol`"], lines)


def _details(rows: list[Row], group: str) -> str:
    chosen = [row for row in rows if row["group"] == group]
    dtypes = list(dict.fromkeys(row["dtype"] for row in chosen))
    by_name = {(row["name"], row["dtype"]): row for row in chosen}
    entrants = [ours for race, ours in RACES.values() if race == group]
    columns = [(ours, dtype) for ours in entrants for dtype in dtypes]

    def line(row: Row) -> list[str]:
        run, program, peer = row["ours"][OURS], row["programs"][OURS], _peer(row, OURS)
        return [
            row["name"] + " †" * row["held_out"],
            f"{row['size']:,}",
            f"{number(run['seconds'], 1e3)} ({number(run['evals'])} + {number(run['hvps'])})",
            f"{program['compile_seconds'] + run['seconds']:.1f}",
            "{step_kernels}, {kernels}".format(**program),
            f"{peer['solver']}: {number(peer['seconds'], 1e3)} ({number(peer['evals'])})"
            if peer
            else "–",
            *(cell(by_name[row["name"], dtype], ours) for ours, dtype in columns),
        ]

    header = ["Problem", "Unknowns", "Ours", "First call, s", "Kernels", "Fastest peer"]
    header += [ours.removeprefix(OURS).strip(", ") + " " + dtype for ours, dtype in columns]
    lines = (line(row) for row in chosen if row["dtype"] == dtypes[0])
    return f"### {group.capitalize()}\n\n" + table(map(str.strip, header), lines)


def tables(rows: list[Row]) -> str:
    groups = dict.fromkeys(row["group"] for row in rows)
    return "\n".join([_summary(rows), _programs(rows), *(_details(rows, g) for g in groups)])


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
