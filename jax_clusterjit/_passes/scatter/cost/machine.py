"""What XLA's CPU back end takes for its basic steps, in nanoseconds."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_clusterjit import _compat
from jax_clusterjit._ir import Context
from jax_clusterjit._ir.bodies import LOOPS, bodies
from jax_clusterjit._ir.inspection import equations
from jax_clusterjit._passes.scatter import dataflow
from jax_clusterjit._passes.scatter.update import Update, bytes_in, has_static_shape, size_of

STREAM = 0.04  # For each byte of a pass over an array.
ARITHMETIC = 0.02  # For each operation on an element, on one thread.
SCATTERED = 1.5  # For each element that a scatter writes apart from its neighbours.
GATHERED = 0.5
BRANCH = 0.1  # For each element of a loop that has one.
PARALLEL_BYTES = 1 << 18  # A fused loop over less runs on one thread.
WAKE_THREADS = 25_000.0 if _compat.JAX_VERSION < (0, 12) else 15_000.0

CACHE_LINE = 64
_CACHE_WAYS, _PAGE = 16, 4096
_TINY_PROGRAM_OPERATIONS = 4000
_LONG_ROW, _EVEN_SHARE = 2048, 64
_LONG_RUN = 64
_SMALL_STEP, _FEW_WINDOWS = 256, 32
_PASSES_TO_REMOVE = frozenset({"add_any", "broadcast_in_dim", "eq", "fence", "iota", "select_n"})
_WHILE_TRIPS = 32  # A guess.


class Estimate(NamedTuple):
    before: float
    after: float
    extra_bytes: float = 0

    @property
    def saving(self) -> float:
        return self.before - self.after


def is_tiny(program: ClosedJaxpr) -> bool:
    """Whether XLA may run a program on the calling thread, but not once it has a few more selects."""
    operations = 0
    for count, eqn in enumerate(equations(program), 1):
        if eqn.primitive.name in dataflow.ELEMENTWISE and has_static_shape(eqn.outvars[0]):
            operations += size_of(eqn.outvars[0])
        if count > 200 or operations > _TINY_PROGRAM_OPERATIONS:
            return False
    return True


def even_length(length: int) -> int:
    """``length``, rounded up if long. A row that threads share unevenly is not vectorised."""
    return length + -length % _EVEN_SHARE * (length > _LONG_ROW)


def trips(context: Context) -> int:
    """About how often a jaxpr runs in one call of the program."""
    return math.prod(map(trips_of, dataflow.enclosing(context)))


def trips_of(eqn: JaxprEqn) -> int:
    length = eqn.params.get("length")
    return 1 if eqn.primitive.name not in LOOPS else length if isinstance(length, int) else _WHILE_TRIPS


def in_place(update: Update) -> float:
    """XLA's own update of a buffer that it may overwrite, which runs on one thread."""
    size, run = size_of(update.values), run_bytes(update)
    payload, total = byte_count(update, size), byte_count(update, size_of(update.operand))
    is_cached = total < PARALLEL_BYTES
    if update.count > 1:
        windows = update.count * (0.3 + 0.7 * (len(update.indexed_axes) + len(update.lanes)))
        is_strided = run == update.dtype.itemsize and size > update.count
        elements = SCATTERED * size * (1 + 3 * _thrashes(update)) if is_strided else STREAM * payload
        return windows * (0.5 if is_cached else 1.0) + STREAM * payload + elements
    runs = payload / max(run, 1)
    missed = min(1.0, max(0.0, total / PARALLEL_BYTES - 1))
    touched = min(runs * max(run, CACHE_LINE), total) * (0.6 + 0.5 * missed)
    return STREAM * touched + 0.3 * runs + (0 if update.is_set else 0.3 * STREAM * payload)


def _thrashes(update: Update) -> bool:
    """Whether the elements of a window are whole pages apart, and so evict one another from the cache."""
    axis = max((axis for axis, extent in enumerate(update.window) if extent > 1), default=0)
    stride = byte_count(update, math.prod(update.shape[axis + 1 :]))
    return update.window[axis] > _CACHE_WAYS and stride % _PAGE == 0


def holding(atoms: Sequence[Any], launch: float) -> float:
    return sum(launch + STREAM * bytes_in(atom) for atom in atoms)


def launch_time(context: Context) -> float:
    """To start a kernel. XLA compiles a small loop whole, and then it is nearly free."""
    in_loop = any(eqn.primitive.name in LOOPS for eqn in dataflow.enclosing(context))
    return 4.0 if in_loop and len(context.jaxpr.eqns) < 300 else 40.0


def fence_time(context: Context) -> float:
    """To hold a small value in memory. That is nearly free in a loop that becomes one kernel."""
    loop = next((eqn for eqn in dataflow.enclosing(context) if eqn.primitive.name in LOOPS), None)
    if loop is None:
        return WAKE_THREADS / 2  # Outside a loop, kernels run side by side.
    return 8.0 if _has_small_steps(bodies(loop)[-1].jaxpr) else 120.0


@_compat.weakref_lru_cache
def _has_small_steps(body: ClosedJaxpr) -> bool:
    """But for the masks, choices and sums of whole arrays, which are what the rules remove."""
    steps = (
        eqn for eqn in equations(body) if not bodies(eqn) and eqn.primitive.name not in _PASSES_TO_REMOVE
    )
    return all(
        not eqn.effects
        and all(map(has_static_shape, (*eqn.invars, *eqn.outvars)))
        and dataflow.touched(eqn) < (_FEW_WINDOWS if "dimension_numbers" in eqn.params else _SMALL_STEP)
        for eqn in steps
    )


def pass_time(update: Update) -> float:
    return STREAM * byte_count(update, size_of(update.operand))


def run_bytes(update: Update) -> int:
    """The length of the contiguous runs in a window."""
    pairs = list(zip(update.window, update.shape, strict=True))[::-1]
    whole = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    return byte_count(update, math.prod(extent for extent, _ in pairs[: whole + 1]))


def short_runs(update: Update) -> int:
    """The number of contiguous runs in a window, unless they are long."""
    run = run_bytes(update) // update.dtype.itemsize
    return math.prod(update.window) // run if 0 < run < _LONG_RUN else 0


def byte_count(update: Update, elements: int) -> int:
    return elements * update.dtype.itemsize
