"""Operations that combine elements. Their padding is filled with a value that changes nothing."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_clusterjit._passes.padding.evaluator import Op, extreme, is_dynamic, rule
from jax_clusterjit._passes.padding.movement import pad_axis


def _identity(op: Op, dtype: Any) -> Any:
    name = op.eqn.primitive.name
    if name.endswith(("max", "logsumexp", "min")):
        return extreme(dtype, 1 if name.endswith("min") else -1)
    if name == "reduce_and":
        return ~np.zeros((), dtype)
    return 1 if name.endswith("prod") else 0


@rule(*(f"reduce_{name}" for name in ("prod", "max", "min", "and", "or", "xor")), "argmax", "argmin")
def _reduce(op: Op, x: Any) -> Any:
    """If the padding ties for the extreme, a real element comes before it and wins."""
    return op.bind(op.mask(x, op.shapes[0], op.params["axes"], _identity(op, x.dtype)))


@rule("reduce_sum")
def _sum(op: Op, x: Any) -> Any:
    return op.bind(op.mask_addends(x, op.shapes[0], op.params["axes"]))


@rule("sub")
def _subtract(op: Op, x: Any, y: Any) -> Any:
    """In a softmax this is the mask that the maximum has too, so XLA computes it once."""
    axis = op.softmaxes.shifted_axis(x, y)
    return op.bind(x if axis is None else op.mask(x, op.shapes[0], [axis], extreme(x.dtype, -1)), y)


@rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def _cumulative(op: Op, x: Any) -> Any:
    axes = [op.params["axis"]] if op.params["reverse"] else []
    return op.bind(op.mask(x, op.shapes[0], axes, _identity(op, x.dtype)))


@rule("dot_general")
def _dot_general(op: Op, *operands: Any) -> Any:
    """Both sides are masked, since zero times NaN is not zero."""
    contracting = op.params["dimension_numbers"][0]
    return op.bind(*map(op.mask_addends, operands, op.shapes, contracting))


@rule("sort")
def _sort(op: Op, *operands: Any) -> Any:
    """The padding gets the key that sorts last, and stability keeps it behind real ones of that key."""
    shape, axis, count = op.shapes[0], op.params["dimension"], op.params["num_keys"]
    if not is_dynamic(shape[axis]):
        return op.bind(*operands)
    keys = [op.mask(key, shape, [axis], _last_key(key.dtype)) for key in operands[:count]]
    return op.bind(*keys, *operands[count:], is_stable=True)


def _last_key(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return complex(np.nan, np.nan)
    return np.nan if jnp.issubdtype(dtype, jnp.floating) else extreme(dtype, 1)


@rule("top_k")
def _top_k(op: Op, x: Any) -> Any:
    """A negative NaN ranks below the padding. The padding cannot be one: a GPU's kernel mishandles it."""
    op.require(op.params.get("is_stable", True), "an unstable choice could pick the padding")
    axis, is_float = op.params.get("axis", -1) % x.ndim, jnp.issubdtype(x.dtype, jnp.floating)
    op.require(not is_float or x.dtype.itemsize > 1, "its dtype has no least value")

    def top(x: Any) -> Any:
        return op.bind(op.mask(x, op.shapes[0], [axis], extreme(x.dtype, -1)))

    def by_bits() -> Any:
        bits = x.view(f"i{x.dtype.itemsize}")
        _, indices = top(jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits))
        return [jnp.take_along_axis(x, indices, axis), indices]

    values, indices = top(x)
    if not is_float:
        return values, indices
    return lax.cond(jnp.isneginf(values).any(), by_bits, lambda: [values, indices])


@rule("reduce_window_sum", "reduce_window_max", "reduce_window_min")
def _reduce_window(op: Op, x: Any) -> Any:
    params = op.params
    op.require(not any(map(is_dynamic, params["window_dimensions"])), "its window cannot be padded")
    x, padding, dilation = _prepare_windows(
        op, x, range(x.ndim), params["padding"], params["base_dilation"], _identity(op, x.dtype)
    )
    return op.bind(x, padding=padding, base_dilation=dilation)


@rule("select_and_scatter_add")
def _select_and_scatter_add(op: Op, source: Any, x: Any) -> Any:
    windows = zip(op.shapes[1], op.params["window_dimensions"], strict=True)
    op.require(all(width == 1 for size, width in windows if is_dynamic(size)), "it pools a padded axis")
    return op.bind(source, x)


@rule("conv_general_dilated")
def _convolution(op: Op, x: Any, kernel: Any) -> Any:
    params, (shape, kernel_shape) = op.params, op.shapes
    (batch, features, *spatial), (outputs, inputs, *window), _ = params["dimension_numbers"]
    op.require(not any(is_dynamic(kernel_shape[axis]) for axis in window), "its window cannot be padded")
    grouped = [params["feature_group_count"], params["batch_group_count"]]
    if params["feature_group_count"] != 1:
        grouped += [shape[features], kernel_shape[outputs]]
    if params["batch_group_count"] != 1:
        grouped += [shape[batch], kernel_shape[outputs]]
    op.require(not any(map(is_dynamic, grouped)), "an axis that it splits into groups cannot be padded")
    x = op.mask(x, shape, [features], 0)
    x, padding, dilation = _prepare_windows(op, x, spatial, params["padding"], params["lhs_dilation"], 0)
    return op.bind(x, op.mask(kernel, kernel_shape, [inputs], 0), padding=padding, lhs_dilation=dilation)


def _prepare_windows(
    op: Op, x: Any, axes: Any, padding: Any, dilation: Any, fill: Any
) -> tuple[Any, Any, Any]:
    """Makes our padding look like the operation's own, and applies any of that which shifts with the size."""
    shape, padding, dilation = op.shapes[0], list(padding), list(dilation)
    x = op.mask(x, shape, axes, fill)
    for number, axis in enumerate(axes):
        if is_dynamic(padding[number][0]):
            config = (*padding[number], dilation[number] - 1)
            x = pad_axis(op, x, axis, config, lax.full_like(x, fill, shape=()))
            padding[number], dilation[number] = (0, 0), 1
    return x, tuple(padding), tuple(dilation)
