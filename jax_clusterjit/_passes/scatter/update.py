"""One view of every indexed update: the six scatters and ``dynamic_update_slice``."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_clusterjit import _compat
from jax_clusterjit._compat import Atom

# The jax.numpy forms, because they also take booleans.
_COMBINERS: dict[str, Callable[[Array, Array], Array]] = {
    "scatter-add": jnp.add,
    "scatter-sub": jnp.subtract,
    "scatter-mul": jnp.multiply,
    "scatter-min": jnp.minimum,
    "scatter-max": jnp.maximum,
}
SCATTERS = frozenset({"scatter", *_COMBINERS})
UPDATES = SCATTERS | {"dynamic_update_slice"}
# The parameters of a scatter that promises nothing, and skips a window whose index is -1.
ANY_INDICES = {
    "mode": lax.GatherScatterMode.FILL_OR_DROP,
    "indices_are_sorted": False,
    "unique_indices": False,
}
# The types that a CPU computes in directly: booleans, integers, float32 and float64.
VECTORISED = frozenset(map(np.dtype, "?bhiqBHIQfd"))


def shape_of(atom: Any) -> tuple[int, ...]:
    return atom.aval.shape


def dtype_of(atom: Any) -> Any:
    return atom.aval.dtype


def size_of(atom: Any) -> int:
    return math.prod(atom.aval.shape)


def bytes_in(atom: Any) -> int:
    return size_of(atom) * atom.aval.dtype.itemsize


def zeros_like(atom: Any, order: Sequence[int] | None = None) -> Array:
    """Zeros of the type of ``atom``, with its axes in that ``order``."""
    shape = shape_of(atom) if order is None else [shape_of(atom)[axis] for axis in order]
    return _compat.match_type(jnp.zeros(shape, dtype_of(atom)), atom.aval)


def has_static_shape(atom: Any) -> bool:
    return isinstance(atom.aval, jax.core.ShapedArray) and all(isinstance(n, int) for n in atom.aval.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    """For each position in ``batch``, a ``window`` of ``values`` is combined into ``operand``.

    A ``dynamic_update_slice`` is the scatter of one window that clips its start.
    """

    eqn: JaxprEqn
    operand: Atom
    values: Atom
    index_atoms: Sequence[Atom]
    dnums: lax.ScatterDimensionNumbers
    clips: bool

    @classmethod
    def of(cls, eqn: JaxprEqn | None) -> Update | None:
        """The update that ``eqn`` is, unless it is none or has a symbolic shape."""
        if eqn is None or eqn.primitive.name not in UPDATES or not all(map(has_static_shape, eqn.invars)):
            return None
        if eqn.primitive.name in SCATTERS:
            operand, indices, values = eqn.invars
            clips = eqn.params["mode"] == lax.GatherScatterMode.CLIP
            return cls(eqn, operand, values, [indices], eqn.params["dimension_numbers"], clips)
        operand, values, *starts = eqn.invars
        axes = tuple(range(len(starts)))
        return cls(eqn, operand, values, starts, lax.ScatterDimensionNumbers(axes, (), axes), clips=True)

    @classmethod
    def undoing(cls, gather: JaxprEqn) -> Update:
        """The set that would put the result of a ``gather`` back, to ask where that reads."""
        (operand, indices), (values,) = gather.invars, gather.outvars
        dnums = lax.ScatterDimensionNumbers(*gather.params["dimension_numbers"])
        return cls(gather, operand, values, [indices], dnums, clips=False)

    @property
    def result(self) -> Atom:
        return self.eqn.outvars[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.operand)

    @property
    def dtype(self) -> Any:
        return dtype_of(self.operand)

    @property
    def is_scatter(self) -> bool:
        return self.eqn.primitive.name != "dynamic_update_slice"

    @property
    def is_set(self) -> bool:
        """Whether old values are overwritten. ``.apply`` shares its primitive with ``.set``."""
        return self.eqn.params.get("update_jaxpr") is None and self.eqn.primitive.name not in _COMBINERS

    @property
    def batch(self) -> tuple[int, ...]:
        return shape_of(self.index_atoms[0])[:-1] if self.is_scatter else ()

    @property
    def count(self) -> int:
        """The number of windows."""
        return math.prod(self.batch)

    @functools.cached_property
    def window_axes(self) -> dict[int, int]:
        """For each axis of the operand along which a window extends, that axis of the values."""
        absent = {*self.dnums.inserted_window_dims, *self.dnums.operand_batching_dims}
        axes = [axis for axis in range(len(self.shape)) if axis not in absent]
        return dict(zip(axes, map(int, self.dnums.update_window_dims), strict=True))

    @functools.cached_property
    def batch_axes(self) -> list[int]:
        """For each axis of ``batch``, that axis of the values."""
        return [axis for axis in range(len(shape_of(self.values))) if axis not in self.window_axes.values()]

    @functools.cached_property
    def lanes(self) -> dict[int, int]:
        """For each axis of the operand that ``vmap`` pairs with one of ``batch``, that axis."""
        dnums = self.dnums
        pairs = zip(dnums.operand_batching_dims, dnums.scatter_indices_batching_dims, strict=True)
        return {int(axis): int(batch_axis) for axis, batch_axis in pairs}

    @functools.cached_property
    def indexed_axes(self) -> list[int]:
        """For each component of an index vector, the axis of the operand that it indexes."""
        return list(map(int, self.dnums.scatter_dims_to_operand_dims))

    @functools.cached_property
    def window(self) -> tuple[int, ...]:
        """The extent of one window along each axis of the operand."""
        sizes = {axis: shape_of(self.values)[own] for axis, own in self.window_axes.items()}
        return tuple(sizes.get(axis, 1) for axis in range(len(self.shape)))

    @property
    def moving_axes(self) -> list[int]:
        """The axes along which a window covers only a part of its lane."""
        sizes = enumerate(zip(self.window, self.shape, strict=True))
        return [axis for axis, (extent, size) in sizes if extent < size and axis not in self.lanes]

    @property
    def turns(self) -> int:
        """The number of windows in each lane."""
        return math.prod(size for axis, size in enumerate(self.batch) if axis not in self.lanes.values())

    def windows(self, values: Array) -> Array:
        """``values`` with the shape ``batch + window``."""
        values = lax.transpose(values, [*self.batch_axes, *self.window_axes.values()])
        return values.reshape(self.batch + self.window)

    def by_turn(self, array: Array) -> Array:
        """An array over ``batch`` or ``batch + window``, lined up with the operand's axes.

        A leading axis runs over the windows that share a lane.
        """
        rank, batch_rank = len(self.shape), len(self.batch)
        if array.ndim == batch_rank:
            array = array.reshape(self.batch + (1,) * rank)
        shared = [axis for axis in range(batch_rank) if axis not in self.lanes.values()]
        own = [self.lanes.get(axis, batch_rank + axis) for axis in range(rank)]
        units = [batch_rank + axis for axis in self.lanes]
        return lax.transpose(array, [*shared, *own, *units]).reshape(-1, *(array.shape[axis] for axis in own))

    def starts(self, index_arrays: Sequence[Array]) -> tuple[dict[int, Array], Array]:
        """Where each window starts along each indexed axis, clipped, and whether it is written."""
        columns = index_arrays
        if self.is_scatter:
            columns = [index_arrays[0][..., number] for number in range(len(self.indexed_axes))]
        starts, written = {}, jnp.ones(self.batch, bool)
        for axis, column in zip(self.indexed_axes, columns, strict=True):
            last = min(self.shape[axis] - self.window[axis], jnp.iinfo(column.dtype).max)
            start = lax.clamp(column.dtype.type(0), column, column.dtype.type(last))
            starts[axis] = start.astype(jnp.int32 if max(self.shape) < 2**31 else column.dtype)
            written = written if self.clips else written & (start == column)
        return starts, written

    def corners(self, indices: Array) -> tuple[dict[int, Array], Array]:
        """`starts` of a scatter, and the lane of each window too."""
        starts, written = self.starts([indices])
        lanes = {axis: lax.broadcasted_iota(jnp.int32, self.batch, lane) for axis, lane in self.lanes.items()}
        return starts | lanes, written

    def rows(self, indices: Array) -> tuple[Array, Array]:
        """The same as vectors, with the axes of the `corners` flattened into one."""
        corners, written = self.corners(indices)
        flat = functools.reduce(
            lambda flat, axis: flat * self.shape[axis] + corners[axis], sorted(corners), 0
        )
        return jnp.ravel(flat), written.ravel()

    def combine(self, old: Array, new: Array) -> Array:
        """What an element becomes, for arrays of elements."""
        if self.is_set:
            return new
        if combiner := _COMBINERS.get(self.eqn.primitive.name):
            return combiner(old, new)
        params = self.eqn.params
        apply = functools.partial(jax.core.eval_jaxpr, params["update_jaxpr"], params["update_consts"])
        return jax.vmap(apply)(old.ravel(), new.ravel())[0].reshape(old.shape)

    def apply(self, operand: Array, values: Array, *index_arrays: Array, **changes: Any) -> Array:
        """The same update of other arrays."""
        operands = (*index_arrays, values) if self.is_scatter else (values, *index_arrays)
        return self.eqn.primitive.bind(
            *_compat.vary_together(operand, *operands), **{**self.eqn.params, **changes}
        )

    def overwrite(self, operand: Array, values: Array, *index_arrays: Array) -> Array:
        """Sets the elements that the update touches, whatever its combiner."""
        if not self.is_scatter:
            return self.apply(operand, values, *index_arrays)
        return lax.scatter(operand, index_arrays[0], values, self.dnums, mode=self.eqn.params["mode"])

    def read(self, operand: Array, *index_arrays: Array) -> Array:
        """The elements of ``operand`` that the values land on, in the shape of the values."""
        if not self.is_scatter:
            return lax.dynamic_slice(operand, index_arrays, self.window, allow_negative_indices=False)
        dnums = lax.GatherDimensionNumbers(*map(tuple, self.dnums))
        return lax.gather(operand, index_arrays[0], dnums, self.window, mode="clip")

    @property
    def operands(self) -> list[Atom]:
        """The operands in the order that `apply` takes them."""
        return [self.operand, self.values, *self.index_atoms]
