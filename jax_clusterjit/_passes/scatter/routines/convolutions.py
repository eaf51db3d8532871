"""A convolution with few channels in each group is a stencil, and one with many belongs in XLA's library.

That makes a matrix product of either, and for the first spends its time on packing a few columns.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._passes.scatter import cost
from jax_clusterjit._passes.scatter.fence import fence, unchanged
from jax_clusterjit._passes.scatter.geometry import Convolution, reaches_library
from jax_clusterjit._passes.scatter.judge import Judge
from jax_clusterjit._passes.scatter.routines import shifts
from jax_clusterjit._passes.scatter.update import VECTORISED, dtype_of


def replace_convolution(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    if not eqn.params["window_strides"]:  # It is a matrix product.
        return None
    return convolution_to_shifts(eqn, context, judge) or channels_last(eqn, context, judge)


def channels_last(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    """A convolution is the transpose of that of transposes. Within a loop, XLA does not try that."""
    if not judge.accepts_routine("channels_last", eqn, cost.windows.channels_last(eqn, context), context):
        return None
    return _if_finite(functools.partial(_in_library, eqn), eqn, context)


def _in_library(eqn: JaxprEqn, x: Array, w: Array) -> Array:
    old, new = eqn.params["dimension_numbers"], Convolution.of(eqn).library_axes
    x, w = jnp.moveaxis(x, old.lhs_spec, new.lhs_spec), jnp.moveaxis(w, old.rhs_spec, new.rhs_spec)
    y = eqn.primitive.bind(fence(x), fence(w), **{**eqn.params, "dimension_numbers": new})
    return jnp.moveaxis(fence(y), new.out_spec, old.out_spec)


def convolution_to_shifts(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    """``y[p]`` is the sum of ``x[p + k] * w[k]``, in a loop over the fewer of ``k`` and ``p``."""
    conv, dtype = Convolution.of(eqn), dtype_of(eqn.outvars[0])
    if dtype not in VECTORISED or dtype == np.bool_ or any(dtype_of(atom) != dtype for atom in eqn.invars):
        return None
    if not isinstance(eqn.params["precision"], tuple | None):  # It names an algorithm.
        return None
    if not judge.accepts_routine("convolution_to_shifts", eqn, cost.windows.as_shifts(eqn, context), context):
        return None
    part = conv._replace(batch=cost.windows.batch_at_once(conv, dtype.itemsize))
    is_held = judge.should_hold(eqn.outvars[0], context) or not conv.keeps_layout
    compute = functools.partial(_in_groups, part, is_held)
    if part.batch < conv.batch:
        compute = functools.partial(_in_parts, compute, part, eqn.outvars[0].aval)
    return _if_finite(compute, eqn, context)


def _if_finite(compute: Callable[..., Array], eqn: JaxprEqn, context: Context) -> Replacement:
    """XLA skips the holes of a dilated input, and its own loops skip the padding too.

    ``compute`` multiplies those zeros by the weights, which is the same only for finite ones.
    """
    conv, is_library = Convolution.of(eqn), reaches_library(eqn, context)
    skips_zeros = conv.dilation > 1 or (conv.share_inside < 1 and not is_library)
    known = context.constant(eqn.invars[1]) if skips_zeros else None
    if (
        not skips_zeros
        or dtype_of(eqn.outvars[0]).kind != "f"
        or (known is not None and np.isfinite(known).all())
    ):
        return Replacement(compute, eqn.invars)
    as_before: Any = functools.partial(_in_library, eqn) if is_library else unchanged(eqn).compute
    return Replacement(lambda x, w: lax.cond(jnp.isfinite(w).all(), compute, as_before, x, w), eqn.invars)


def _in_parts(compute: Callable[..., Array], part: Convolution, result: Any, x: Array, w: Array) -> Array:
    """A few examples of the batch at a time, so that the padded copy stays small."""
    x_axis, y_axis = part.axes.lhs_spec[0], part.axes.out_spec[0]

    def write(number: Array, y: Array) -> Array:
        examples = fence(lax.dynamic_slice_in_dim(x, number * part.batch, part.batch, x_axis))
        return lax.dynamic_update_slice_in_dim(y, fence(compute(examples, w)), number * part.batch, y_axis)

    blank = shifts.filled(result.shape, result.dtype.type(0), [x, w])
    return lax.fori_loop(0, x.shape[x_axis] // part.batch, write, blank)


def _in_groups(conv: Convolution, is_held: bool, x: Array, w: Array) -> Array:
    """Gives one of the two forms the axes (group, batch, input, *space) and (group, output, input, *taps)."""
    form = _by_places if conv.has_wide_kernel else _by_taps
    x_axes, w_axes, y_axes = conv.axes
    x, w = x.transpose(x_axes), w.transpose(w_axes)
    if conv.splits_batch:
        x = x.reshape(conv.groups, conv.batch, *x.shape[1:])
    else:
        x = x.reshape(conv.batch, conv.groups, conv.inputs, *x.shape[2:]).swapaxes(0, 1)
    y = form(conv, x, w.reshape(conv.groups, conv.outputs, *w.shape[1:]), fence if is_held else jnp.asarray)
    return y.swapaxes(0, 1).reshape(conv.batch, -1, *conv.places).transpose(np.argsort(y_axes))


def _by_taps(conv: Convolution, x: Array, w: Array, finish: Callable[[Array], Array]) -> Array:
    """A pass over the result for each weight. The groups lie along the first axis, or else the last."""
    *others, length = conv.places
    if spare := cost.even_length(length) - length:
        *padding, (low, high, holes) = conv.padding
        padding.append((low, high + spare * conv.place_steps[-1], holes))
        return finish(
            _by_taps(conv._replace(places=[*others, length + spare], padding=padding), x, w, fence)[
                ..., :length
            ]
        )
    if conv.has_minor_groups:
        x, w = (jnp.moveaxis(array, 0, -1)[None] for array in (x, w))
    else:
        x, w = x[..., None], w[..., None]
    (first, *_, last), ones = w.shape, [1] * len(conv.places)
    x = shifts.padded(x, 0, [(0, 0, 0)] * 3 + [*conv.padding, (0, 0, 0)])
    weights = fence(jnp.moveaxis(w.reshape(first, 1, conv.outputs, -1, *ones, last), 3, 0))
    offsets = shifts.offsets([1, 1, conv.inputs, *conv.taps, 1], [1, 1, 1, *conv.tap_steps, 1])
    sizes, steps = [first, conv.batch, 1, *conv.places, last], [1, 1, 1, *conv.place_steps, 1]

    def add(total: Array, offset: Array, weight: Array) -> Array:
        return total + shifts.shifted(x, offset, sizes, steps) * weight

    zeros = shifts.filled([first, conv.batch, conv.outputs, *conv.places, last], x.dtype.type(0), [x, w])
    y = finish(shifts.fold(add, zeros, offsets, weights))
    return jnp.moveaxis(y[0], -1, 0) if conv.has_minor_groups else y[..., 0]


def _by_places(conv: Convolution, x: Array, w: Array, finish: Callable[[Array], Array]) -> Array:
    """A product with the whole kernel for each place, as in the gradient of a filter."""
    x, w = shifts.padded(x, 0, [(0, 0, 0)] * 3 + conv.padding), fence(w)
    summed = list(range(2, x.ndim))

    def product(offset: Array) -> Array:
        window = shifts.shifted(x, offset, [*x.shape[:3], *conv.taps], [1, 1, 1, *conv.tap_steps])
        return lax.dot_general(window, w, ((summed, summed), ([0], [0])))

    y = lax.map(product, shifts.offsets([1, 1, 1, *conv.places], [1, 1, 1, *conv.place_steps]))
    return finish(jnp.moveaxis(y, 0, -1).reshape(*y.shape[1:], *conv.places))
