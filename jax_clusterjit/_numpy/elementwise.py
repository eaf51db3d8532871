"""Arithmetic, logic and elementary functions."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_clusterjit._numpy.arrays import LARGE, Type, bit_width
from jax_clusterjit._numpy.table import Kernel, Op, Rule, Trait, plain, register


def _either(ufunc: Kernel, on_scalars: Kernel | None = None) -> Rule:
    """On NumPy scalars, an operator takes a tenth of the time of its ufunc."""
    return lambda op: ufunc if op.shape or on_scalars is None else on_scalars


def _mul(op: Op) -> Kernel:
    if any(operand.dtype != op.dtype for operand in op.operands):
        return lambda x, y: np.multiply(x, y, dtype=op.dtype, casting="unsafe")
    return np.multiply if op.shape else operator.mul


def _div(op: Op) -> Kernel:
    """On integers XLA rounds toward zero, and sets every bit where the divisor is zero."""
    if op.dtype.kind in "fc":
        return np.divide if op.shape else operator.truediv
    ones = ~op.dtype.type(0)
    if not op.shape:
        return lambda x, y: x // y + (x % y != 0 and (x < 0) != (y < 0)) if y else ones

    def divide(x: Any, y: Any) -> Any:
        if x.size and y.size and x.min() >= 0 and y.min() > 0:
            return x // y
        return np.where(y == 0, ones, (x - np.fmod(x, y)) // y)

    return divide


def _rem(op: Op) -> Kernel:
    if op.dtype.kind == "f":
        return np.fmod
    if not op.shape:
        return lambda x, y: x % y if x >= 0 and y > 0 else np.fmod(x, y) if y else x

    def remainder(x: Any, y: Any) -> Any:
        if not y.ndim and y > 0 and x.min(initial=0) >= 0:  # NumPy divides by a scalar far more quickly.
            return x - x // y * y
        return np.fmod(x, y) if y.all() else np.where(y == 0, x, np.fmod(x, y))

    return remainder


def _extremum(ufunc: np.ufunc, wins: Callable[[Any, Any], Any]) -> Rule:
    """XLA puts -0 below 0. Of two zeros NumPy gives the second, or on some processors the right one."""
    loses_tie = np.signbit if ufunc is np.maximum else lambda zero: ~np.signbit(zero)

    def on_scalars(x: Any, y: Any) -> Any:
        return x if wins(x, y) or x != x or (x == y == 0 and loses_tie(y)) else y

    def on_floats(x: Any, y: Any) -> Any:
        x, y = (x, y) if x.ndim else (y, x)
        if not y.ndim and x.size >= LARGE:  # Beside a scalar, NumPy's ``clip`` is several times quicker.
            return _clip(x, y, np.inf) if ufunc is np.maximum else _clip(x, -np.inf, y)
        if not y.ndim and (y or not loses_tie(y)):
            return ufunc(x, y)
        result, ties = ufunc(x, y), x == y
        return np.where(ties & loses_tie(y), x, result) if ties.any() else result

    def on_complex(x: Any, y: Any) -> Any:
        return np.where(np.where(x.real == y.real, wins(x.imag, y.imag), wins(x.real, y.real)), x, y)

    def rule(op: Op) -> Kernel:
        if op.dtype.kind == "c" or not op.shape:
            return on_complex if op.dtype.kind == "c" else on_scalars
        return on_floats if op.dtype.kind == "f" else ufunc

    return rule


_max, _min = _extremum(np.maximum, operator.gt), _extremum(np.minimum, operator.lt)


def _clip(x: Any, low: Any, high: Any) -> Any:
    """Clips floats to scalar bounds. Which zero NumPy gives at a bound of zero is not defined."""
    result = x.clip(low, high)
    if low == 0 and high > 0 and not np.signbit(low):
        return np.add(result, 0, out=result)
    if low and high:
        return result
    low_is_negative, high_is_negative = np.signbit([low, high])
    is_negative = np.signbit(x) & low_is_negative | high_is_negative
    return np.copysign(result, np.where(is_negative, -1, 1), out=result)


def _clamp(op: Op) -> Kernel:
    raise_to, lower_to = _max(op), _min(op)

    def clamp(low: Any, x: Any, high: Any, *, out: Any = None) -> Any:
        if x.size >= LARGE and x.dtype.kind == "f" and not (low.ndim or high.ndim):
            return x.clip(low, high, out) if low and high else _clip(x, low, high)
        return lower_to(raise_to(x, low), high)

    return clamp


def _sign(op: Op) -> Kernel:
    return (lambda x: np.copysign(np.sign(x), x)) if op.dtype.kind == "f" else np.sign


def _equality(ufunc: np.ufunc, compare: Kernel) -> Rule:
    """Only the operator compares random keys."""
    return lambda op: ufunc if op.shape and op.operands[0].dtype.kind != "V" else compare


def _integer_pow(op: Op, *, y: int) -> Kernel:
    """Repeated squaring, which rounds as XLA does and is quicker than ``np.power``."""

    def power(x: Any, n: int) -> Any:
        result = None
        while n > 1:
            if n & 1:
                result = x if result is None else result * x
            x, n = x * x, n >> 1
        return x if result is None else result * x

    if y == 2:
        return np.square if op.shape else lambda x: x * x
    if y in (0, 1):
        return np.positive if y else np.ones_like
    return (lambda x: power(x, y)) if y > 0 else lambda x: op.dtype.type(1) / power(x, -y)


def _pow(op: Op) -> Kernel:
    def on_integers(x: Any, y: Any) -> Any:
        exponent: Any = np.where(y < 0, y & 1, y)
        return np.where((y < 0) & (abs(x) != 1), 0, x**exponent)

    if op.dtype.kind in "iu":
        return on_integers
    return np.power if op.operands[1].dtype == op.dtype else lambda x, y: np.power(x, y.astype(op.dtype))


def _round(op: Op, *, rounding_method: Any) -> Kernel:
    def away_from_zero(x: Any) -> Any:
        whole = np.trunc(x)
        return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)

    return np.rint if rounding_method.name == "TO_NEAREST_EVEN" else away_from_zero


def _logistic(op: Op) -> Kernel:
    one = op.dtype.type(1)

    def in_place(x: Any) -> Any:
        if not x.ndim:
            return one / (one + np.exp(-x))
        y: Any = np.negative(x, out=None if op.into is None else x)
        np.exp(y, out=y)
        y += one
        return np.reciprocal(y, out=y)

    return in_place


def _complex(x: Any, y: Any) -> Any:
    result = np.empty(np.broadcast_shapes(x.shape, y.shape), np.result_type(x, np.complex64))
    result.real, result.imag = x, y
    return result


def _atan2(x: Any, y: Any) -> Any:
    return -1j * np.log((y + 1j * x) / np.sqrt(x * x + y * y)) if np.iscomplexobj(x) else np.arctan2(x, y)


def _fma(x: Any, y: Any, z: Any) -> Any:
    return np.multiply(x, y, dtype=np.longdouble if x.dtype == np.float64 else np.float64) + z


def _polynomial(x: Any, *coefficients: Any) -> Any:
    return functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))


def _sinpi(x: Any) -> Any:
    """The reduction to a quarter turn is exact, so whole numbers give exactly zero."""
    turns = np.rint(x)
    value = np.sin(np.pi * (x - turns).astype(np.float64)) * (1 - 2 * np.mod(turns, 2))
    return np.where(x == turns, value * 0 * np.copysign(1, value) * np.copysign(1, x), value)


def _cospi(x: Any) -> Any:
    return _sinpi(0.5 - np.mod(abs(x).astype(np.float64), 2)) + 0.0


def _on_bits(function: Callable[..., Any]) -> Rule:
    """The rule for a function of a width and of operands whose bits are read as unsigned."""

    def rule(op: Op) -> Kernel:
        width = bit_width(Type.of(op.eqn.outvars[0].aval).dtype)
        unsigned = np.dtype(f"u{op.dtype.itemsize}")
        mask = unsigned.type((1 << width) - 1)
        return lambda *xs: np.asarray(function(width, *(x.astype(unsigned) & mask for x in xs))).astype(
            op.dtype
        )

    return rule


def _shift_right_logical(op: Op) -> Kernel:
    return np.right_shift if op.dtype.kind == "u" else _on_bits(lambda _, x, y: x >> y)(op)


def _shift_right_arithmetic(op: Op) -> Kernel:
    def shift(width: int, x: Any, y: Any) -> Any:
        sign = (x >> (width - 1)) * x.dtype.type((1 << width) - 1)
        return ((x ^ sign) >> y) ^ sign

    return np.right_shift if op.dtype.kind == "i" else _on_bits(shift)(op)


def _clz(width: int, x: Any) -> Any:
    for step in range(width.bit_length() - 1):
        x = x | x >> (1 << step)
    return width - np.bitwise_count(x)


def _mulhi(op: Op) -> Kernel:
    width = bit_width(Type.of(op.eqn.outvars[0].aval).dtype)
    wide = object if width == 64 else f"{op.dtype.kind}8"
    return lambda x, y: np.array(np.asarray(x).astype(wide) * np.asarray(y).astype(wide) >> width, op.dtype)


def total_order(x: Any) -> Any:
    """Integers that order as the floats ``x`` do, with -0 below 0 and NaNs at both ends."""
    if x.dtype.kind != "f":
        return x
    bits = x.view(f"i{x.dtype.itemsize}")
    return bits ^ (bits >> (8 * x.dtype.itemsize - 1) & np.iinfo(bits.dtype).max)


def _in_total_order(compare: Kernel) -> Rule:
    return lambda op: lambda x, y: compare(total_order(x), total_order(y))


_COMPUTES = Trait.ELEMENTWISE | Trait.ALLOCATES

register(
    {
        "abs": _either(np.abs, abs),
        "add": _either(np.add, operator.add),
        "add_any": _either(np.add, operator.add),
        "and": _either(np.bitwise_and, operator.and_),
        "clamp": _clamp,
        "clz": _on_bits(_clz),
        "div": _div,
        "eq": _equality(np.equal, operator.eq),
        "eq_to": _in_total_order(operator.eq),
        "ge": _either(np.greater_equal, operator.ge),
        "gt": _either(np.greater, operator.gt),
        "integer_pow": _integer_pow,
        "le": _either(np.less_equal, operator.le),
        "le_to": _in_total_order(operator.le),
        "lt": _either(np.less, operator.lt),
        "lt_to": _in_total_order(operator.lt),
        "max": _max,
        "min": _min,
        "mul": _mul,
        "mulhi": _mulhi,
        "ne": _equality(np.not_equal, operator.ne),
        "neg": _either(np.negative, operator.neg),
        "not": _either(np.invert, operator.invert),
        "or": _either(np.bitwise_or, operator.or_),
        "population_count": _on_bits(lambda _, x: np.bitwise_count(x)),
        "rem": _rem,
        "shift_left": _either(np.left_shift, operator.lshift),
        "shift_right_arithmetic": _shift_right_arithmetic,
        "shift_right_logical": _shift_right_logical,
        "sign": _sign,
        "square": _either(np.square, lambda x: x * x),
        "sub": _either(np.subtract, operator.sub),
        "xor": _either(np.bitwise_xor, operator.xor),
    },
    _COMPUTES | Trait.EXACT_ON_INTEGERS,
)

_SAME_NAMES = "cbrt ceil cos cosh exp exp2 expm1 floor log log1p log2 sin sinh sqrt tan tanh"
_UFUNCS = {
    **{name: name for name in _SAME_NAMES.split()},
    **{name: f"arc{name[1:]}" for name in ["acos", "acosh", "asin", "asinh", "atan", "atanh"]},
    "is_finite": "isfinite",
}
_FORMULAS = {
    "acospi": lambda x: np.arccos(x, dtype=np.float64) / np.pi,
    "asinpi": lambda x: np.arcsin(x, dtype=np.float64) / np.pi,
    "atan2": _atan2,
    "atan2pi": lambda x, y: np.arctan2(x, y, dtype=np.float64) / np.pi,
    "atanpi": lambda x: np.arctan(x, dtype=np.float64) / np.pi,
    "complex": _complex,
    "conj": np.conjugate,
    "cospi": _cospi,
    "exp2m1": lambda x: np.expm1(x * np.log(2)),
    "fma": _fma,
    "fmuladd": _fma,
    "log2p1": lambda x: np.log1p(x) / np.log(2),
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "polynomial": _polynomial,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sinpi": _sinpi,
    "tanpi": lambda x: _sinpi(x) / _cospi(x),
}
register({name: _either(getattr(np, ufunc)) for name, ufunc in _UFUNCS.items()}, _COMPUTES)
register({name: plain(formula) for name, formula in _FORMULAS.items()}, _COMPUTES)
register({"logistic": _logistic, "pow": _pow, "round": _round}, _COMPUTES)
register({"nextafter": _either(np.nextafter)}, _COMPUTES | Trait.NARROW)
register({"imag": _either(np.imag), "real": _either(np.real)}, Trait.ELEMENTWISE)
