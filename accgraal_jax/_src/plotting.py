"""Convergence plots."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from accgraal_jax._src import extras
from accgraal_jax._src.solver.solution import Solution, Step

_MARKERS = {Step.ACCELERATED: ".", Step.HESSIAN: "+", Step.NEWTON: "x"}


def plot(solutions: Solution | Sequence[Solution] | dict[str, Solution], *more: Solution) -> Any:
    """Draw the value, gradient norm and step size of solutions made with `history=True`.

    Markers on the value show each step that was not a quasi-Newton step.

    Args:
        solutions: A solution, a list, or a dict whose keys label the curves. A batch gives one
            curve a lane.
        *more: Further solutions.

    Returns:
        The matplotlib figure.

    Examples:
        >>> import jax.numpy as jnp, accgraal_jax as ag
        >>> sol = ag.minimize(lambda x: jnp.cosh(x - 3), 0.0, history=True)
        >>> print(len(ag.plot({"default": sol}).axes))
        3
    """
    pyplot = extras.require("matplotlib.pyplot", "plot")
    if not isinstance(solutions, dict):
        listed = [solutions] if isinstance(solutions, Solution) else list(solutions)
        solutions = {f"run {number}": sol for number, sol in enumerate(listed, 1)}
    labelled = [
        *solutions.items(),
        *((f"run {n}", s) for n, s in enumerate(more, len(solutions) + 1)),
    ]
    if any(sol.history is None for _, sol in labelled):
        raise ValueError("plot needs solutions that were made with history=True.")

    figure, axes = pyplot.subplots(1, 3, figsize=(11, 3.4), sharex=True, layout="constrained")
    handles, shown = [], {}
    for number, (_, sol) in enumerate(labelled):
        assert sol.history is not None
        logs = sol.history.value, sol.history.grad_norm, sol.history.step_size
        steps = int(np.max(sol.num_steps)) + 1
        value, *others = (
            np.reshape(log, (-1, log.shape[-1]))[:, :steps].astype(float) for log in logs
        )
        gaps = value - np.fmin.reduce(value, 1, keepdims=True)
        for axis, curves in zip(axes, (gaps, *others)):
            lines = axis.semilogy(
                np.where(curves > 0, curves, np.nan).T, color=f"C{number}", lw=1.2
            )
        handles.append(lines[0])
        kinds = np.reshape(sol.history.kind, (len(value), -1))[:, :steps]
        for kind, marker in _MARKERS.items():
            lanes, at = np.nonzero((kinds == kind) & (gaps > 0))
            if at.size:
                shown[kind] = axes[0].scatter(at, gaps[lanes, at], 18, f"C{number}", marker=marker)
    names = [kind.name.capitalize().replace("Accelerated", "Accelerated GRAAL") for kind in shown]
    if shown:
        axes[0].legend(shown.values(), names, title="steps other than quasi-Newton")
    for axis, title in zip(axes, ("value − its least", "gradient norm", "step size")):
        axis.set(title=title, xlabel="step")
        axis.grid(alpha=0.3)
    if len(labelled) > 1:
        # Labels are plain text: a dollar sign does not start a formula.
        legend = axes[1].legend(handles, [str(label) for label, _ in labelled])
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure
