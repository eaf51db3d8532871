"""Python's ``int``, ``float`` and ``bool`` inside a compiled loop.

All three are held as float64, which is Python's float and exact for the integers allowed here. Where
Python would raise, or the two could differ, an operation notes a hazard, and Python takes that iteration.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_clusterjit import _compat
from jax_clusterjit._clustering.memo.copies import StandsForScalar

KINDS = (bool, int, float)

# XLA flushes subnormal numbers to zero. No product or quotient of numbers in this range is one.
_SMALL, _LARGE = 1e-150, 1e150


def wide() -> Any:
    return jax.enable_x64(True)


class Scalar(jax.Array, StandsForScalar):
    """Among arrays it acts as a weakly typed one, as a Python scalar does."""

    __slots__ = ("hazards", "kind", "number", "terms")
    __hash__ = None  # pyright: ignore[reportAssignmentType]

    def __init__(self, number: Any, kind: type, hazards: list[Any]) -> None:
        self.number, self.kind, self.hazards = number, kind, hazards
        self.terms: dict[object, int] = {object(): 1}  # An integer as a sum of unknowns. None stands for 1.

    def constant(self) -> int:
        """Its value, if its unknowns cancel."""
        if any(count for unknown, count in self.terms.items() if unknown is not None):
            raise TypeError("The scalar varies.")
        return self.terms.get(None, 0)

    @property
    def aval(self) -> Any:
        return jax.typeof(self.kind())

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    @property
    def ndim(self) -> int:
        return 0

    @property
    def dtype(self) -> np.dtype:
        return self.aval.dtype

    def __jax_array__(self) -> Any:
        dtype = self.dtype
        with wide():
            if self.kind is bool:
                return self.number != 0
            return _compat.cast(self.number, dtype, weak_type=True)

    def _refuse(self, *args: Any) -> Any:
        raise TypeError("The value of a scalar is not known while its loop is traced.")

    __bool__ = __format__ = __repr__ = __str__ = _refuse

    def __neg__(self) -> Any:
        if self.kind is not float:
            return 0 - self
        with wide():
            return Scalar(-self.number, float, self.hazards)

    def __abs__(self) -> Any:
        with wide():
            return Scalar(abs(self.number), float if self.kind is float else int, self.hazards)


def number_of(value: Any) -> Any:
    """A Python scalar or a `Scalar`, as a float64."""
    if type(value) is Scalar:
        return value.number
    if type(value) not in KINDS or (type(value) is int and abs(value) > 2**31):
        raise TypeError(value)
    with wide():
        return jnp.asarray(np.float64(value))


def kind_of(value: Any) -> type:
    return value.kind if type(value) is Scalar else type(value)


def checked(number: Any, kind: type, hazards: list[Any]) -> Scalar:
    if kind is int:
        hazards.append(~(abs(number) < 2**31))
        number = jnp.where(number == 0, 0.0, number)  # An integer has no negative zero.
    return Scalar(number, kind, hazards)


def is_extreme(number: Any) -> Any:
    return (number != 0) & ~((abs(number) > _SMALL) & (abs(number) < _LARGE))


def _calculate(name: str, left: Any, right: Any, hazards: list[Any]) -> Scalar:
    kind = float if name == "truediv" or float in (kind_of(left), kind_of(right)) else int
    if name in ("floordiv", "mod") and kind is float:
        raise TypeError(name)
    if name == "pow" and kind is int and not (type(right) is int and right >= 0):
        raise TypeError(name)
    a, b = number_of(left), number_of(right)
    with wide():
        if name in _COMPARISONS:
            return Scalar(getattr(operator, name)(a, b).astype(np.float64), bool, hazards)
        if kind is float:  # XLA would regroup constants, or multiply by a reciprocal.
            a, b = lax.optimization_barrier((a, b))
        result = getattr(operator, name)(a, b)
        if name in ("truediv", "floordiv", "mod"):
            hazards.append(b == 0)
        if kind is float and name not in ("add", "sub"):
            hazards.append(
                is_extreme(a) | is_extreme(b) | is_extreme(result) | ((result == 0) & (a * b != 0))
            )
            result = jnp.where(hazards[-1], 0.0, result)  # It also keeps a product from fusing into a sum.
        scalar = checked(result, kind, hazards)
    if kind is int:
        scalar.terms = _terms(name, left, right) or scalar.terms
    return scalar


def _terms_of(value: Any) -> dict[object, int]:
    return value.terms if type(value) is Scalar else {None: value}


def _terms(name: str, left: Any, right: Any) -> dict[object, int] | None:
    if name == "mul" and Scalar in (type(left), type(right)) and int in (type(left), type(right)):
        factor, scalar = (left, right) if type(left) is int else (right, left)
        return {unknown: factor * count for unknown, count in scalar.terms.items()}
    if name not in ("add", "sub"):
        return None
    a, b = (_terms_of(left), _terms_of(right))
    return {unknown: getattr(operator, name)(a.get(unknown, 0), b.get(unknown, 0)) for unknown in a | b}


def _operator(name: str, reflected: bool) -> Callable[[Scalar, Any], Any]:
    def method(self: Scalar, other: Any) -> Any:
        if kind_of(other) in KINDS:
            return _calculate(name, *((other, self) if reflected else (self, other)), self.hazards)
        if not isinstance(other, jax.Array):
            raise TypeError(other)
        operands = (other, self.__jax_array__()) if reflected else (self.__jax_array__(), other)
        return getattr(operator, name)(*operands)

    return method


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
for _name in (*_COMPARISONS, "add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Scalar, f"__{_name}__", _operator(_name, reflected=False))
    if _name not in _COMPARISONS:
        setattr(Scalar, f"__r{_name}__", _operator(_name, reflected=True))
_compat.register_stand_in(Scalar, Scalar.__jax_array__)


def truth(value: Any) -> Any:
    """``bool(value)``: a Python bool if that is known, and else a traced one."""
    if type(value) is Scalar:
        with wide():
            return value.number != 0
    if isinstance(value, jax.Array):
        return jnp.reshape(value, ()).astype(bool)
    return bool(value)


def select(condition: Any, yes: Any, no: Any, hazards: list[Any]) -> Scalar:
    if kind_of(yes) is not kind_of(no):
        raise TypeError(yes, no)
    numbers = number_of(yes), number_of(no)
    with wide():
        return Scalar(lax.select(condition, *numbers), kind_of(yes), hazards)


class Range(NamedTuple):
    """A ``range`` whose bounds may be `Scalar`s."""

    start: Any
    stop: Any
    step: int
