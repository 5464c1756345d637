"""Time every solver on every problem, and print the tables of docs/benchmarks.md."""

import argparse
import dataclasses
import json
import re
from pathlib import Path

import jax

from examples.benchmarks import harness, problems, report, solvers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libsvm", type=Path, help="a folder with mushrooms, a9a.t and w8a")
    parser.add_argument("--only", default="", help="a regular expression for 'group: problem'")
    parser.add_argument("--skip", help="a regular expression for solvers to leave out")
    parser.add_argument("--dtypes", nargs="+", default=list(harness.GAPS), choices=harness.GAPS)
    parser.add_argument("--cap", type=float, default=0.5, help="seconds for one solve")
    parser.add_argument("--out", type=Path, default=Path("speed.json"), help="also names the plot")
    options = parser.parse_args()

    def wanted(solver: str, dtype: str) -> bool:
        ablation = solver in (solvers.BY_GRADIENT, solvers.NO_METRIC, solvers.PAPER)
        skipped = options.skip and re.search(options.skip, solver)
        return not (skipped or ablation and dtype == "float32")

    if jax.default_backend() != "cpu":  # the peers get the precision that `minimize` asks for
        jax.config.update("jax_default_matmul_precision", "highest")
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}", flush=True)
    rows = []
    for problem in problems.everything(options.libsvm):
        if not re.search(options.only, f"{problem.group}: {problem.name}"):
            continue
        about = dict(
            name=problem.name, group=problem.group, size=problem.x0.size, held_out=problem.held_out
        )
        for dtype, results in harness.measure(problem, options.dtypes, wanted, options.cap).items():
            found = {solver: dataclasses.asdict(result) for solver, result in results.items()}
            rows.append(about | dict(dtype=dtype, cap=options.cap, results=found))
            print(f"{problem.name}, {dtype}: {report.times(report.speedup(rows[-1]))}", flush=True)
        options.out.write_text(json.dumps(rows))
        jax.clear_caches()
    print(report.tables(rows))
    report.plot(rows, options.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
