"""Estimates for what XLA hands to a library, against a fused loop of its own."""

import itertools
import math

from jax.extend.core import JaxprEqn

from jax_clusterjit import _compat
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context
from jax_clusterjit._ir.bodies import CALLS
from jax_clusterjit._passes.scatter import dataflow
from jax_clusterjit._passes.scatter.cost.machine import WAKE_THREADS, Estimate
from jax_clusterjit._passes.scatter.update import bytes_in, dtype_of, has_static_shape, shape_of, size_of

LIBRARY_ELEMENTS = 4096  # From this size XLA hands a reduction to the library.
FUSED_TERMS = 32  # XLA makes a tree of longer reductions, with its terms in memory.

_VECTOR = 8  # The library is slow along an axis that does not fill one.
_POLYNOMIALS = frozenset({"erf_inv", "exp", "log", "log1p", "logistic", "tanh"})  # XLA vectorises these.
_LIBRARY_REDUCTIONS = frozenset({"dot_general", "reduce_max", "reduce_min", "reduce_sum", *CALLS})
_TERM = 0.2  # For each term of a fused loop.


def reduction(eqn: JaxprEqn, context: Context) -> Estimate:
    shape, axes, size = shape_of(eqn.invars[0]), eqn.params["axes"], size_of(eqn.invars[0])
    terms = size // size_of(eqn.outvars[0])
    if size < LIBRARY_ELEMENTS or not 1 < terms <= FUSED_TERMS:
        return Estimate(1, 1)
    # The library then holds neither the terms nor their sums in memory, where XLA's loops would.
    if _is_streamed(eqn.invars[0], context) and _is_reduced_again(eqn.outvars[0], context):
        return Estimate(1, 1)
    # On JAX 0.11, only the library vectorises a sine.
    fused = {other.primitive.name for other in dataflow.expression(eqn.invars[0], None, context).eqns}
    if _compat.JAX_VERSION[:2] == (0, 11) and fused & {"sin", "cos"}:
        return Estimate(1, 1)
    inner = math.prod(shape[max(axes) + 1 :])
    if _compat.JAX_VERSION < (0, 11) and inner >= 4000:  # It splits long columns badly between threads.
        return Estimate(1.5 * size, _fused(size))
    return Estimate(3.2 * size / terms * (inner < _VECTOR), _fused(size))


def product(dot: JaxprEqn) -> Estimate:
    (summed, _), (shared, _) = dot.params["dimension_numbers"]
    terms, batch = (math.prod(shape_of(dot.invars[0])[axis] for axis in axes) for axes in (summed, shared))
    rows, columns = (size_of(atom) // (batch * terms) for atom in dot.invars)
    after = _fused(dataflow.touched(dot))
    if not 1 < terms <= FUSED_TERMS or columns >= _VECTOR:
        return Estimate(after, after)
    if rows == columns == 1:
        return Estimate(5.0 * batch * (batch * terms >= LIBRARY_ELEMENTS), after)
    if _compat.JAX_VERSION >= (0, 12):
        return Estimate(after, after)
    if batch > 1 and 4 <= terms < _VECTOR and 1 < rows < _VECTOR and columns > 1:  # A call for each matrix.
        return Estimate(600.0 * batch, after)
    return Estimate({1: 1.5, 4: 3.0}.get(columns, 10.0) * batch * rows, after)


def sort(eqn: JaxprEqn) -> Estimate:
    """A call for each comparison, against all pairs at once. Only many rows repay their compilation."""
    size, length = size_of(eqn.invars[0]), shape_of(eqn.invars[0])[eqn.params["dimension"]]
    after = 5000 + _fused(size * (3 * length + 10 * len(eqn.invars)))
    return Estimate(14.0 * size * math.log2(length), after, extra_bytes=4 * size)  # For the places.


def hashing(eqn: JaxprEqn) -> Estimate:
    """JAX's loop over the rounds of a hash is a dozen kernels for each trip, unless it is tiny."""
    size, is_key = size_of(eqn.outvars[0]), eqn.primitive.name != "random_bits"
    return Estimate((3000 if size > _VECTOR else 300) + 4.5 * size, 50 + (3.0 if is_key else 1.5) * size)


def held_scores(search: JaxprEqn, context: Context) -> Estimate:
    """A logarithm or an exponential takes eight times as long for one element at a time."""
    (scores,), size = search.invars, size_of(search.invars[0])
    eqns = dataflow.expression(scores, None, context).eqns if context.is_used_once(scores) else []
    costly = sum(eqn.primitive.name in _POLYNOMIALS and size_of(eqn.outvars[0]) == size for eqn in eqns)
    # An array that is held for them anyway, such as their random bits, is dead by then.
    sources = [atom for eqn in eqns for atom in eqn.invars if size_of(atom) == size]
    is_free = any(
        (eqn := context.producer(atom)) and eqn.primitive.name not in dataflow.FUSIBLE for atom in sources
    )
    return Estimate(size * (1 + 6 * costly), 1000 + size * (1.5 + costly), 0 if is_free else bytes_in(scores))


def _is_streamed(terms: Atom, context: Context) -> bool:
    """Whether ``terms`` are broadcast from smaller arrays, as between all pairs of bodies."""
    computed = dataflow.ELEMENTWISE | dataflow.RESHAPES
    atoms = [terms, *(atom for eqn in dataflow.expression(terms, None, context).eqns for atom in eqn.invars)]
    stored = [
        atom for atom in atoms if not (eqn := context.producer(atom)) or eqn.primitive.name not in computed
    ]
    return all(has_static_shape(atom) and size_of(atom) < size_of(terms) for atom in stored)


def _is_reduced_again(sums: Atom, context: Context) -> bool:
    """Whether ``sums`` go through elementwise work into a reduction or a product, or might in a call."""
    reached, passing = [sums], dataflow.ELEMENTWISE | dataflow.RESHAPES
    for atom in itertools.islice(reached, dataflow.HORIZON):
        for eqn in context.consumers(atom):
            if eqn.primitive.name in _LIBRARY_REDUCTIONS and dtype_of(atom).kind == "f":
                return True
            if eqn.primitive.name in passing and eqn.outvars[0] not in reached:
                reached.append(eqn.outvars[0])
    return len(reached) > dataflow.HORIZON


def _fused(terms: int) -> float:
    return 500 + _TERM * terms + WAKE_THREADS * min(1.0, terms / 100_000)
