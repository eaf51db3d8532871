"""``float``, ``min``, ``math.exp`` and the like, on the scalars of a compiled loop."""

import functools
import math
import operator
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_clusterjit._clustering.loops.scalars import (
    KINDS,
    Range,
    Scalar,
    checked,
    is_extreme,
    kind_of,
    select,
    truth,
    wide,
)
from jax_clusterjit._compat import Tracer


def on_scalars(hazards: list[Any], function: Any) -> Any:
    """What a statement of a compiled loop calls in place of one of Python's functions on scalars."""
    if type(function) is types.MethodType and isinstance(function.__self__, Tracer):
        return (
            functools.partial(_item, hazards, function.__self__) if function.__func__ is _ITEM else function
        )
    replacement = _REPLACEMENTS.get(id(function))
    if replacement is None:
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        is_traced = any(isinstance(arg, jax.Array) for arg in args)
        return replacement(hazards, *args, **kwargs) if is_traced else function(*args, **kwargs)

    return call


def window(array: Any, index: Any) -> Any:
    """``array[index]``, where a slice such as ``i : i + 32`` may move."""
    parts = list(index) if type(index) is tuple else [index]
    for axis, part in enumerate(parts):
        if type(part) is not slice or Scalar not in (type(part.start), type(part.stop)):
            continue
        is_aligned = all(kind_of(before) in (slice, int) for before in parts[:axis])
        if not (isinstance(array, jax.Array) and is_aligned and part.step is None):
            raise TypeError(array)
        size = part.stop - part.start
        size.hazards.append(truth(part.start < 0) | truth(part.stop > array.shape[axis]))
        array = lax.dynamic_slice_in_dim(array, part.start, size.constant(), axis)
        parts[axis], index = slice(None), None
    return array[tuple(parts) if index is None else index]


def _item(hazards: list[Any], value: Any) -> Scalar:
    if type(value) is Scalar:
        return value
    kind = {"b": bool, "i": int, "u": int, "f": float}[value.dtype.kind]
    with wide():
        return checked(value.reshape(()).astype(np.float64), kind, hazards)


def _scalar(hazards: list[Any], value: Any) -> Scalar:
    if value.ndim:
        raise TypeError(value)
    return _item(hazards, value)


def _integer(rounding: Callable[[Any], Any]) -> Callable[..., Scalar]:
    def replacement(hazards: list[Any], value: Any) -> Scalar:
        number = _scalar(hazards, value).number
        with wide():
            return checked(rounding(number), int, hazards)

    return replacement


def _bool(hazards: list[Any], value: Any) -> Scalar:
    return _item(hazards, truth(value))


def _float_test(test: Callable[[Any], Any]) -> Callable[..., Scalar]:
    def replacement(hazards: list[Any], value: Any) -> Scalar:
        number = _scalar(hazards, value).number
        with wide():
            return _item(hazards, test(number))

    return replacement


def _elementary(function: Callable[[Any], Any]) -> Callable[..., Scalar]:
    def replacement(hazards: list[Any], value: Any) -> Scalar:
        number = _scalar(hazards, value).number
        with wide():
            result = function(number)
            hazards.append(is_extreme(number) | is_extreme(result) | ((result == 0) & (abs(number) > 1)))
            return Scalar(result, float, hazards)

    return replacement


def _extremum(beats: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def replacement(hazards: list[Any], first: Any, second: Any) -> Any:
        condition = truth(beats(second, first))
        if kind_of(first) in KINDS:
            return select(condition, second, first, hazards)
        if jax.typeof(first) != jax.typeof(second) or kind_of(second) in KINDS:
            raise TypeError(first, second)
        return lax.select(condition, second, first)

    return replacement


def _range(hazards: list[Any], *bounds: Any) -> Range:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if kind_of(start) is not int or kind_of(stop) is not int or type(step) is not int or not step:
        raise TypeError(bounds)
    return Range(start, stop, step)


_ITEM = vars(Tracer)["item"]
_REPLACEMENTS: dict[int, Callable[..., Any]] = {
    id(float): lambda hazards, value: Scalar(_scalar(hazards, value).number, float, hazards),
    id(int): _integer(jnp.trunc),
    id(bool): _bool,
    id(min): _extremum(operator.lt),
    id(max): _extremum(operator.gt),
    id(range): _range,
    id(math.floor): _integer(jnp.floor),
    id(math.ceil): _integer(jnp.ceil),
    **{
        id(getattr(math, name)): _elementary(getattr(jnp, name))
        for name in ("sqrt", "exp", "log", "sin", "cos")
    },
    id(math.isnan): _float_test(jnp.isnan),
    id(math.isinf): _float_test(jnp.isinf),
    id(math.isfinite): _float_test(jnp.isfinite),
}
