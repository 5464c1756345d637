"""The rival methods against published counts, and the benchmark harness."""

import jax.numpy as jnp
import numpy as np
import pytest

from examples.benchmarks import (
    experiments,
    harness,
    jobs,
    overheads,
    problems,
    report,
    rivals,
    solvers,
    speed,
    trust,
)

# Iterations to a relative gap of 1e-8, from the results released with Yan and Zhang (2026),
# "Linear Convergence of Adaptive Accelerated Gradient Methods: A Unified Framework".
PUBLISHED = {10: (57, 95), 100: (143, 262), 1000: (412, 494)}


def ridge(condition):
    rng = np.random.default_rng(np.random.SeedSequence([0, 0]))
    A, d, r, x0 = rng.random((24, 32)), rng.normal(size=32), rng.random(), rng.normal(size=32)
    b, top = A @ (r ** (1 / 32) * d / np.linalg.norm(d)), np.linalg.norm(A, 2) ** 2 / 24
    mu = top / (condition - 1)
    fun = lambda x: jnp.sum((A @ x - b) ** 2) / 48 + mu * x @ x / 2
    answer = np.linalg.solve(A.T @ A / 24 + mu * np.eye(32), A.T @ b / 24)
    task = rivals.Task(fun, x0, float(fun(answer)), top + mu, distance=np.linalg.norm(x0 - answer))
    return task, 1e-8 * float(fun(x0) - fun(answer))


@pytest.mark.parametrize("condition", PUBLISHED)
def test_rivals_match_published_counts(condition):
    task, goal = ridge(condition)
    counts = [
        len(rivals.run(method, task, 1000, goal)[1])
        for method in (rivals.adanag_g12, rivals.ac_fgm)
    ]
    np.testing.assert_allclose(counts, PUBLISHED[condition], rtol=0 if condition == 10 else 0.2)


def test_every_rival_converges():
    task, goal = ridge(10)
    for name, method in (
        rivals.OURS | rivals.TUNING_FREE | rivals.TOLD_L | rivals.TOLD_L0_L1
    ).items():
        assert rivals.cost(method, task, 20_000, 1e4 * goal) < np.inf, name


@pytest.fixture(autouse=True)
def wait_for_the_peers_on_a_busy_machine(monkeypatch):
    monkeypatch.setattr(harness, "LEAST_SECONDS", 3)


def test_the_race_takes_the_loosest_tolerance_that_is_accurate_enough():
    problem, wanted = problems.fit("huber", "diabetes", True), (solvers.OURS, solvers.SCIPY)
    row = harness.race(problem, harness.Judge(problem), "float64", wanted.__contains__)
    ours, by_error, by_gap = row["ours"][solvers.OURS], *row["peers"].values()
    assert ours["success"] and ours["error"] < 1e-6 and row["loosened"] == 1
    assert 1e-9 < by_error["error"] <= 1e-6 and by_gap["gap"] <= 1e-8
    assert 5 < by_gap["evals"] < by_error["evals"] < 100

    row["dtype"] = "float64"
    assert report.speedup(row) == by_error["seconds"] / ours["seconds"]
    ours["success"] = False
    assert report.cell(row) == "failed"


@pytest.mark.parametrize(
    ("command", "arguments", "expected"),
    [
        (
            speed,
            "--only c.iris|L1.sq.*tes.raw --solvers ^accgraal$|optax|scikit --dtypes float64",
            "| Bounds and L1 | float64 |",
        ),
        (trust, "--count 2 --first-seed 2 --solvers accgraal", "| accgraal | 100.0%"),
        (trust, "--count 2 --everyday --sizes 5", "| float64 | 1 | 0 | 0 | 0 |"),
        (trust, "--count 2 --first-seed 4 --separation", "| With a minimiser | SUCCESS | 1 | 1 |"),
        (overheads, "--shrink 1000", "100.00% solved"),
        (jobs, "--tiny", "| **Raw features** |"),
        (experiments, "--budget 500", "| Geometric mean |"),
    ],
    ids=["speed", "trust", "everyday", "separation", "overheads", "jobs", "experiments"],
)
def test_a_command_on_a_tiny_input(command, arguments, expected, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["", *arguments.split()])
    command.main()
    assert expected in capsys.readouterr().out
