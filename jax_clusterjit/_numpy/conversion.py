"""Changes of dtype."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_clusterjit._numpy.arrays import bit_width, widened
from jax_clusterjit._numpy.table import Kernel, Op, Trait, register


def _convert_element_type(op: Op) -> Kernel:
    return converter(op.operands[0].dtype, op.dtype)


def converter(source: np.dtype[Any], target: np.dtype[Any]) -> Kernel:
    """Converts to a new array. From floats to integers XLA saturates, and takes NaN to zero."""
    if source.kind == "c" and target.kind != "c":
        from_real = converter(np.finfo(source).dtype, target)
        return lambda x: from_real(x.real)
    wide_source, wide_target = widened(source), widened(target)

    def cast(x: Any, *, out: Any = None) -> Any:
        if out is None:
            return x.astype(target)
        np.copyto(out, x, "unsafe")
        return out

    if wide_source.kind == "f" and wide_target.kind in "iu":
        low, high = int(jnp.iinfo(target).min), int(jnp.iinfo(target).max)

        def saturate(x: Any) -> Any:
            x = x.astype(wide_source, copy=False)
            result = x.astype(wide_target)
            if x.size and not (float(low) <= x.min() and x.max() < float(high + 1)):
                limit = wide_target.type
                result = np.where(x >= float(high + 1), limit(high), np.where(x < low, limit(low), result))
                result = np.where(x != x, limit(0), result)
            return result.astype(target, copy=False)

        def hope(x: Any, *, out: Any = None) -> Any:
            """The processor flags a value that these types cannot hold, which saves a look at the range."""
            try:
                with np.errstate(invalid="raise"):
                    return cast(x, out=out)
            except FloatingPointError:
                return saturate(x)

        return hope if source == wide_source and target.name in ("int32", "int64") else saturate
    if wide_source != source and wide_target != target:  # NumPy lacks casts between some narrow types.
        return lambda x: x.astype(wide_source).astype(target)
    return cast


def _bitcast_convert_type(op: Op) -> Kernel:
    source, target = bit_width(op.operands[0].dtype), bit_width(op.dtype)

    def reinterpret(x: Any) -> Any:
        data = np.ascontiguousarray(x).reshape(-1)
        if source < 8 or target < 8:  # NumPy gives each narrow element a byte of its own.
            bits = np.unpackbits(data.view(np.uint8), bitorder="little").reshape(-1, max(source, 8))
            data = np.packbits(bits[:, :source].reshape(-1, target), axis=1, bitorder="little").reshape(-1)
        return data.view(op.dtype).reshape(op.shape)[()]

    return reinterpret


def _reduce_precision(op: Op, *, exponent_bits: int, mantissa_bits: int) -> Kernel:
    own = jnp.finfo(op.dtype)
    largest_exponent = 2 ** (exponent_bits - 1) - 1

    def reduce(x: Any) -> Any:
        y = x.astype(np.float64)
        if mantissa_bits < own.nmant:
            step = (np.frexp(y)[1] - 1).clip(own.minexp) - mantissa_bits
            y = np.ldexp(y, -step)
            y = np.ldexp(y.round(), step)
        if exponent_bits < own.nexp:
            y = np.where(abs(y) >= 2.0 ** (largest_exponent + 1), y * np.inf, y)
            y = np.where(abs(y) < 2.0 ** (1 - largest_exponent), y * 0, y)
        return y.astype(op.dtype)

    return reduce


_CONVERTS = Trait.NARROW | Trait.ELEMENTWISE | Trait.ALLOCATES
register({"convert_element_type": _convert_element_type}, _CONVERTS | Trait.EXACT_ON_INTEGERS)
register({"reduce_precision": _reduce_precision}, _CONVERTS)
register({"bitcast_convert_type": _bitcast_convert_type}, Trait.NARROW | Trait.EXACT_ON_INTEGERS)
