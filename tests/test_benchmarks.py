"""The rival methods against published counts, and the benchmark harness."""

import jax.numpy as jnp
import numpy as np
import pytest

from examples.benchmarks import harness, problems, report, rivals, solvers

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


def test_the_harness_finds_a_tolerance_for_each_solver(tmp_path):
    problem, wanted = (
        problems.fit("huber", "diabetes", True),
        (solvers.OURS, solvers.OPTAX, solvers.SCIPY),
    )
    results = harness.measure(problem, ["float64"], lambda name, _: name in wanted, cap=60)[
        "float64"
    ]
    assert all(5 < results[name].evals < 100 for name in wanted)
    row = dict(name="fit", group="small", size=11, held_out=False, dtype="float64")
    row["results"] = {name: vars(result) for name, result in results.items()}
    report.plot([row], tmp_path / "speed.png")
    assert report.times(report.speedup(row)) in report.tables([row])
