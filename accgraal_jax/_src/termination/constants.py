"""Every constant of the termination test, with its reason. Each is a heuristic, set by trial.

Sizes are in Jacobi-scaled variables, where the Hessian's diagonal is about 1.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

# What tol means

DEFAULT_TOL = {32: 3e-4, 64: 1e-6}  # within reach up to condition numbers of 1e3 and 1e9
LOOSEST_TOL = 0.01  # further out, a Newton step is too poor a measure of the error
UNCOUPLED = 1e-3  # the most that other entries may add to a row of K, if it stands alone
STANDS_OUT = 4  # times a direction's root mean square; few entries of a spread one are larger

# Entries that f ignores because terms cancel

RESCALING = 0.91  # of f, to sample its rounding; the first powers all round differently
LEVEL = 6  # times the largest sample of its rounding; more would take in raw years
LEAST_SAMPLES = 2  # one alone is tiny or zero about once in 3,000 times
CLEAR = 300  # times those, beyond which no more are drawn
LOST = 1 / 2  # of the digits of its terms, by a curvature, whose rounding may all lean one way

# When to test. A round of steps ends when one is so short that the test is likely to pass.

SHORT_BEFORE_NEWTON = 1 / 2  # of √tol; the test's own Newton step then squares the error
SHORT_BEFORE_KRYLOV = 1 / 100  # of √tol, since a test without the matrix is dear
STEPS_PER_LENGTH = 4  # without it, the error is a step longer for every so many steps taken
SHORTER = 0.03, 0.3  # the range of the factor on that length after a failed test
NO_GAIN = 1 / 16  # roundings of the round's fall; a long step that gains less is along flat ground
SHORTEST_ROUND = 64  # steps, unless Hessians come sooner; later rounds are half the run
LONG_RUN = 256  # steps, after which every round is tested: a Newton step may then do better

# The error estimate

MISS_ODDS = 1e-3  # of a weak direction: a random vector must shrink to this, or prove flat
SOLVE_SHARE = 1 / 2  # of tol, that the linear solve may leave in the Newton step
FLAT_ROUNDINGS = {32: 1, 64: 8}  # of curvature; a raw year beside an intercept has 2 in float32
PURE = 1e-6  # of that; a solve cleans a flat direction so far, since curvature in it lends a slope
PURIFYING = 1 / 4  # while each iteration leaves no more of its curvature than this
LONG_STEP = 3  # and takes no step this much longer than all before it, which would be along it
FLAT_ACCURACY = 1e-9  # of the linear solve where f is flat, so that a faint slope stands out
HELD_ROUNDINGS = 4  # of the gradient; a weaker pull does not release an entry from its limit
VERTEX = 1 / 2  # of the digits; a prox's derivative that has lost so many leaves nothing free
NEARLY_FLAT = 0.03  # condition times eps; past it the minimiser does not count as unique
SAMPLES = 6  # of the slope's noise; one alone can be tiny by chance, or exactly zero
SAMPLE_MARGIN = 5  # a slope this much above the largest is real, and noise moves x this much less
NUDGE = 1 / 4  # of √eps, relative to x: even long sums round afresh, and f is still quadratic
FLAT_NUDGE = 16  # roundings of x, where f is flat: more would add to the noise
AVERAGED = 64  # gradients, once progress has stopped; their mean has an eighth of the noise
STRETCH = 5  # times tol, by which an entry of faint curvature is moved to see its gradient follow
FURTHER = 1.5  # times as far at each turn, since a coarse gradient may follow one move by chance
LAG = 1 / 200  # of the next move; a gradient that has kept so close is not coarse
DEPARTURE = 1 / 2  # of the distance by which it does not follow; x lies that far off on average
FOLLOWED = 0.01  # the share of a flat direction's slope at which a search along it ends
PROX_ROUNDINGS = 1 / 16  # of x; the worst is ¼, but then most right answers would be refused
MOST_NOISE = 100  # roundings of the size of x and f; a larger jump in the gradient is a kink
CANCELS = 1e-4  # roundings of x; more noise shows that large terms cancel, and may leave a bias
BIAS = 20  # times that noise, summed with one sign; weights that should add to 1 have shown 9
NOISE_MARGIN = 30  # roundings, that a long sum may carry
HESSIAN_DRIFT = 0.1  # over the step; eˣ, x⁴ and a barrier all lose over half their curvature
NO_DRIFT = 0.01  # in the 2-norm; about the odds that a barrier hides in so little
BUDGET = 200, 2  # products for one solve: so many, and so many more for each step taken

# Giving up

VALUE_ROUNDINGS = 16  # a smaller change of F's value says nothing
FALL_ROUNDINGS = 100  # squared, of F's size: the fall that the gradient's rounding can feign
LEAST_FALL = 1 / 2  # of the digits of what a Jacobi step promises; at a kink, steps gain less
PROGRESS = 1 / 2  # of the error, or of the squared Newton decrement: a smaller fall may be noise
PATIENCE = 40  # the idleness at which a run gives up
IDLE_AT_NOISE = 10  # of that, for a round with no progress while the Hessian holds still
IDLE_IN_MOTION = 2  # and while it changes or f slopes: 20 rounds lead away from any barrier
ZERO_ROUNDINGS = 100  # x is zero if it is within this many roundings of f's or x₀'s scale
ZERO_NOISE = 1e3  # and within this many times the gradient's noise

# No minimiser

COLLAPSE = 0.55  # the share of their digits that an entry's curvature and slope lose in a tail
FADED = 2 / 3  # and a direction's; a slope can round to zero with 100 roundings of curvature left
RAY_NUDGE = 8  # roundings of x; what they do to a ray's slope is excused, for each of its lengths
RAY_ROUNDINGS = 16  # of its longest entry, by which a solve may leave the ray off the flat
AHEAD = 3  # times the way travelled, by which a tail's slope has faded
FAR = 1000  # times that way, or x, within which any exponential has underflowed or turned
MISMATCH = 10  # a step, slope or gain so much larger than expected shows that f has changed
OPEN_WAY = 100  # lengths of a ray, that a constraint must allow to within one of them
TAIL_DEPTH = 0.85  # the share of the digits by which the slope falls before its decay is judged
TAIL_SPAN = 0.05  # the share of the way over which it is judged
TAIL_DECAY = 1 / 4  # the share of its fall, in the logarithm, that a tail may make there
NEAREST = 1e-30  # the least share of the way at which the slope is sought
BISECTIONS = 16  # on a logarithmic scale, these place that span to 0.1%
ENDLESS = {32: 1e-7, 64: 1e-11}  # slope over distance, past which a run need not come to rest
SCATTER = 2  # roundings, by which x stays off the flat direction, or f is off far along it
STRAIGHT = 0.4  # of F's fall, in the second half of the way; a line has ½ there, and x² has ¼
ONWARD = 1 / 4  # of that fall, over as long a way again; a line has all of it


def eps(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps)


def budget(steps: Array) -> Array:
    return BUDGET[0] + BUDGET[1] * steps


def runaway(dtype: Any) -> float:
    """A downhill move of this length counts as unbounded, since its square would overflow."""
    return float(jnp.finfo(dtype).max) ** 0.5


def flat_curvature(dtype: Any, exact: bool = True) -> float:
    """Curvature that is lost in rounding. Differences of gradients lose a third of the digits."""
    return FLAT_ROUNDINGS[jnp.finfo(dtype).bits] * eps(dtype) ** (1 if exact else 2 / 3)
