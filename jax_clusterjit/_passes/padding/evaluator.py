"""The evaluator, the table of rules, and what a rule is given."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jax_clusterjit import _compat
from jax_clusterjit._compat import SymbolicDim, evaluate_dimension
from jax_clusterjit._ir import Context
from jax_clusterjit._ir.retracing import bind, retrace
from jax_clusterjit._passes.padding.softmax import Softmaxes

RULES: dict[str, Callable[..., Any]] = {}


def rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers ``function(op, *operands)`` for primitives of these names."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


class NoRule(Exception):
    """An equation cannot run on padded arrays."""

    def __init__(self, eqn: JaxprEqn, reason: str) -> None:
        super().__init__(reason)
        self.primitive, self.source = eqn.primitive.name, _compat.current_line()


def is_dynamic(dimension: Any) -> bool:
    return isinstance(dimension, SymbolicDim)


@dataclasses.dataclass(frozen=True)
class Extents:
    """For each symbol, the size to which it is padded, and its real size as a traced int32."""

    capacities: dict[str, int]
    sizes: Sequence[Any]
    softmaxes: Softmaxes = dataclasses.field(default_factory=Softmaxes, kw_only=True)

    def capacity(self, value: Any) -> Any:
        """``value`` with each dimension in it replaced by its padded size."""
        if type(value) in (tuple, list):
            return type(value)(map(self.capacity, value))
        return evaluate_dimension(value, self.capacities)

    def size(self, dimension: Any) -> Any:
        """The real size of a dimension: an integer, or a traced int32."""
        if not is_dynamic(dimension):
            return int(dimension)
        return evaluate_dimension(dimension, dict(zip(self.capacities, self.sizes, strict=True)))


@dataclasses.dataclass(frozen=True)
class Op(Extents):
    """One equation with a dynamic dimension."""

    eqn: JaxprEqn
    context: Context

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def shapes(self) -> list[Any]:
        """The symbolic shapes of the operands."""
        return [getattr(atom.aval, "shape", ()) for atom in self.eqn.invars]

    @property
    def out_shape(self) -> Any:
        return self.eqn.outvars[0].aval.shape  # pyright: ignore[reportAttributeAccessIssue]

    def bind(self, *operands: Any, **changes: Any) -> Any:
        """The primitive itself, on the padded shapes."""
        params = {name: self.capacity(value) for name, value in {**self.params, **changes}.items()}
        return self.eqn.primitive.bind(*operands, **params)

    def is_real(self, padded_shape: Sequence[int], shape: Any, axes: Iterable[int]) -> Any:
        """Which elements are not padding along any of ``axes``, or ``None`` if all are."""
        tests = [
            lax.lt(lax.broadcasted_iota(np.int32, tuple(padded_shape), axis), self.size(shape[axis]))
            for axis in axes
            if is_dynamic(shape[axis])
        ]
        return functools.reduce(lax.bitwise_and, tests) if tests else None

    def mask(self, x: Any, shape: Any, axes: Iterable[int], fill: Any) -> Any:
        """``x`` with ``fill`` in its padding along ``axes``."""
        is_real = self.is_real(np.shape(x), shape, axes)
        return x if is_real is None else lax.select(is_real, x, lax.full_like(x, fill))

    def mask_addends(self, x: Any, shape: Any, axes: Iterable[int]) -> Any:
        """``x`` ready to be summed along ``axes``."""
        harmless = self.softmaxes.weighted_axis(x)
        return self.mask(x, shape, [axis for axis in axes if axis != harmless], 0)

    def require(self, condition: bool, reason: str) -> None:
        if not condition:
            raise NoRule(self.eqn, reason)


def evaluate(closed: ClosedJaxpr, extents: Extents, operands: Sequence[Any]) -> list[Any]:
    """Traces ``closed`` on padded operands, or raises `NoRule`."""
    context = Context(closed)

    def apply(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        operands = list(map(_with_type_of, eqn.invars, operands))
        if any(True for _ in _dimensions_of(eqn)):
            op = Op(extents.capacities, extents.sizes, eqn, context, softmaxes=extents.softmaxes)
            results = _apply_rule(op, operands)
        else:
            results = bind(eqn, *operands)
        extents.softmaxes.observe(eqn, operands, results)
        return results

    return list(map(_with_type_of, closed.jaxpr.outvars, retrace(closed, operands, apply)))


def _apply_rule(op: Op, operands: list[Any]) -> Sequence[Any]:
    primitive = op.eqn.primitive
    op.require(primitive.name in RULES, "it has no rule for padded arrays")
    try:
        results = RULES[primitive.name](op, *operands)
    except (TypeError, ValueError, NotImplementedError) as error:  # Such as a mask on an exotic dtype.
        raise NoRule(op.eqn, f"its rule for padded arrays does not apply: {error}") from error
    return results if primitive.multiple_results else [results]


def _with_type_of(atom: Any, value: Any) -> Any:
    """A rule need not keep a weak type, or the dtype of a size."""
    wanted, given = atom.aval, jax.typeof(value)
    if not isinstance(wanted, jax.core.ShapedArray) or not isinstance(wanted.dtype, np.dtype):
        return value
    is_alike = (given.dtype, given.weak_type) == (wanted.dtype, wanted.weak_type)
    return value if is_alike else _compat.cast(value, wanted.dtype, weak_type=wanted.weak_type)


class Dimension(NamedTuple):
    value: Any
    # An axis of an array, as opposed to an offset or a number that the program computes with.
    is_axis: bool


def dimensions(jaxpr: ClosedJaxpr | Jaxpr) -> dict[Dimension, JaxprEqn]:
    """The dynamic dimensions of the equations at any depth, each with the first that has it."""
    return _dimensions(getattr(jaxpr, "jaxpr", jaxpr))


@_compat.weakref_lru_cache
def _dimensions(jaxpr: Jaxpr) -> dict[Dimension, JaxprEqn]:
    return {dimension: eqn for eqn in reversed(jaxpr.eqns) for dimension in _dimensions_of(eqn)}


def _dimensions_of(eqn: JaxprEqn) -> Iterator[Dimension]:
    for atom in (*eqn.invars, *eqn.outvars):
        yield from (Dimension(size, True) for size in getattr(atom.aval, "shape", ()) if is_dynamic(size))
    yield from _dimensions_in(tuple(eqn.params.values()))


def _dimensions_in(value: Any) -> Iterator[Dimension]:
    if is_dynamic(value):
        yield Dimension(value, False)
    elif isinstance(value, Jaxpr | ClosedJaxpr):
        yield from dimensions(value)
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _dimensions_in(item)


def take(x: Any, positions: Any, axis: int) -> Any:
    """The slices of ``x`` at these positions. Those out of range are padding, and may be anything."""
    numbers = lax.GatherDimensionNumbers(tuple(a for a in range(x.ndim) if a != axis), (axis,), (axis,))
    sizes = tuple(1 if a == axis else size for a, size in enumerate(x.shape))
    return lax.gather(x, positions[:, None], numbers, sizes, mode="clip")


def positions(length: int) -> jax.Array:
    return lax.iota(np.int32, length)


def extreme(dtype: Any, sign: int) -> Any:
    """The least (``sign=-1``) or the greatest (``sign=1``) value of a dtype."""
    if dtype == np.bool_:
        return sign > 0
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).max if sign > 0 else jnp.iinfo(dtype).min, dtype)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return complex(sign * np.inf, sign * np.inf)
    has_infinity = np.isinf(np.array(np.inf).astype(dtype))
    return sign * np.inf if has_infinity else jnp.finfo(dtype).max if sign > 0 else jnp.finfo(dtype).min
