"""Race every solver on every problem, and print the tables of docs/benchmarks.md."""

import argparse
import itertools
import json
import re
from pathlib import Path

import jax

from examples.benchmarks import harness, problems, report, suite


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libsvm", type=Path, nargs="+", default=[], help="further tables to fit")
    parser.add_argument("--held-out", action="store_true", help="add those problems, to publish")
    parser.add_argument("--only", default="", help="a regular expression for 'group: problem'")
    parser.add_argument("--solvers", default="", help="a regular expression for their names")
    parser.add_argument("--dtypes", nargs="+", default=list(harness.TOL), choices=harness.TOL)
    parser.add_argument("--out", type=Path, default=Path("speed.json"), help="also names the plot")
    options = parser.parse_args()

    if jax.default_backend() != "cpu":  # the peers get the precision that `minimize` asks for
        jax.config.update("jax_default_matmul_precision", "highest")
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}", flush=True)
    sets = {
        False: itertools.chain(suite.tuned_on(), map(problems.libsvm, options.libsvm)),
        True: suite.held_out() if options.held_out else (),
    }
    rows = []
    for held_out, problem in ((key, problem) for key in sets for problem in sets[key]):
        if not re.search(options.only, f"{problem.group}: {problem.name}"):
            continue
        about = dict(name=problem.name, group=problem.group, size=problem.x0.size)
        judge = harness.Judge(problem)
        for dtype in options.dtypes:
            with jax.enable_x64(dtype == "float64"):
                found = harness.race(problem, judge, dtype, re.compile(options.solvers).search)
            rows.append(about | dict(held_out=held_out, dtype=dtype) | found)
            print(f"{problem.name}, {dtype}: {report.cell(rows[-1])}", flush=True)
        options.out.write_text(json.dumps(rows))
        jax.clear_caches()
    print(report.tables(rows))
    report.plot(rows, options.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
