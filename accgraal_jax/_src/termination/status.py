"""How a run can end."""

import enum


class Status(enum.IntEnum):
    """The values of `Solution.status`."""

    SUCCESS = 0
    SMALL_GRADIENT = 1
    MAX_STEPS = 2
    STALLED = 3
    BAD_START = 4
    NO_MINIMISER = 5
    BAD_BOUNDS = 6
    INFEASIBLE = 7

    @property
    def message(self) -> str:
        """What happened, and what to do next."""
        return _MESSAGES[self]


RUNNING = Status.MAX_STEPS  # the status of a run that is cut off

_MESSAGES = {
    Status.SUCCESS: "x is within about tol of a minimiser.",
    Status.SMALL_GRADIENT: "The gradient norm fell to gtol, which does not bound the error in x.",
    Status.MAX_STEPS: "Out of steps. Raise max_steps, or continue with state=sol.state.",
    Status.STALLED: (
        "Progress stopped before x could be confirmed to tol; sol.error estimates how good x is. "
        "Use float64 or a looser tol. If that fails, check that f is smooth, and pass kinks as "
        "prox or bounds."
    ),
    Status.BAD_START: (
        "The value or gradient at x0 is not finite. Check the data, and start inside f's domain."
    ),
    Status.NO_MINIMISER: (
        "f keeps falling as x grows: it is unbounded, or its infimum is not attained. "
        "Add a penalty or bounds."
    ),
    Status.BAD_BOUNDS: "A lower bound is above its upper bound, or a penalty strength is negative.",
    Status.INFEASIBLE: "No x meets the equality constraints, within any bounds. Check A and b.",
}


def describe(code: int, unique: bool, nan_gradient: bool) -> str:
    status = Status(code)
    message = status.message
    if nan_gradient:
        message = (
            "The value at x0 is finite, but its gradient is not. The usual cause is a norm or "
            "sqrt at zero: write jnp.sum(x**2) for norm(x)**2, or start elsewhere."
        )
    if status == Status.SUCCESS and not unique:
        message += " f is flat there: the minimiser is not unique, or needs more precision."
    return f"{status.name}: {message}"
