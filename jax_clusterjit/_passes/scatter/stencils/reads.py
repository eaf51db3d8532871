"""How an array in memory is laid over a grid."""

import functools
import math
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_clusterjit._passes.scatter.fence import fence
from jax_clusterjit._passes.scatter.stencils.grid import Grid
from jax_clusterjit._passes.scatter.stencils.terms import Term
from jax_clusterjit._passes.scatter.update import shape_of, size_of


class Read:
    """A term that is in memory. Where it is not needed, it may read anything.

    A shift is a gather of one window for each row, from the flat array. That has no branch, and LLVM
    vectorises it. Where windows will not do, the term is first copied into the shape of the grid.
    """

    def __init__(self, term: Term, grid: Grid) -> None:
        self._term, self._grid = term, grid
        pairs = list(zip(term.view, _strides(shape_of(term.atom)), strict=True))
        # For each axis of the grid along which the term varies, its step in the flat array.
        self._steps = {place.axis: stride for place, stride in pairs if place.axis is not None}
        self._row_steps = list(enumerate(_strides(grid.inner), grid.split))
        skew = sum(term.needed[axis][0] * (self._steps.get(axis, 0) - step) for axis, step in self._row_steps)
        self._first_start = sum(place.offset * stride for place, stride in pairs) + skew
        self._inner = [axis for axis in self._steps if axis >= grid.split]
        # The same for the axes that number the rows, and along each the first and last that are needed.
        self._outer = {axis: step for axis, step in self._steps.items() if axis < grid.split}
        self._corners = [{axis: term.needed[axis][end] for axis in self._outer} for end in (0, -1)]
        if grid.tiles > 1 and self._inner:
            self._outer[grid.split] = grid.length
            for corner, end in zip(self._corners, (0, -1), strict=True):
                corner[grid.split] = term.needed[-1][end] // grid.length
        self._last_start = size_of(term.atom) - grid.length

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the result, along the axes of the grid."""
        grid = self._grid
        return tuple(
            size if axis in self._steps or (axis >= grid.split and self._inner) else 1
            for axis, size in enumerate(grid.shape)
        )

    @functools.cached_property
    def is_sliced(self) -> bool:
        """Whether XLA's own slice is as good. It makes a branch of a pad, and a division of a merge."""
        if any(max(amounts) > 0 for amounts in self._padding):
            return False
        # Two fenced arrays may be one buffer. XLA would overwrite it if either were read only elementwise.
        if size_of(self._term.atom) == math.prod(self._grid.shape) == math.prod(self.shape):
            return False
        long_axes = sum(size > 1 for size in self._grid.inner)
        is_whole = len(self._inner) == long_axes and not any(map(any, self._padding))
        return not self._inner or long_axes == 1 or is_whole

    @functools.cached_property
    def is_gathered(self) -> bool:
        if self.is_sliced or not self._outer or any(place.step > 1 for place in self._term.view):
            return False
        # Along an axis where just one point is needed, any step will do.
        spans, is_tiled = self._term.needed, self._grid.tiles > 1
        if any(
            self._steps.get(axis) != step
            for axis, step in self._row_steps
            if is_tiled or len(spans[axis]) > 1
        ):
            return False
        first, last = map(self._start, self._corners)
        overhang = max(-first, last - self._last_start)
        return self._last_start >= 0 and overhang <= min(self._outer.values())

    @property
    def clipped_rows(self) -> list[dict[int, int]]:
        """The needed rows whose windows stick out of the array. The gather would move them."""
        return [corner for corner in self._corners if not 0 <= self._start(corner) <= self._last_start]

    def __call__(self, array: Array) -> Array:
        """The term, in a shape that broadcasts to the grid's rows."""
        grid, zero = self._grid, np.zeros((), array.dtype)
        if not self.is_gathered:
            sizes = [size if axis in self._steps else 1 for axis, size in enumerate(grid.shape)]
            aligned = lax.pad(array, zero, self._padding).reshape(sizes)
            inner = [size if self._inner else 1 for size in grid.rows[grid.split :]]
            aligned = jnp.broadcast_to(aligned, self.shape).reshape(*self.shape[: grid.split], *inner)
            return aligned if self.is_sliced else fence(aligned)
        row = {axis: grid.index(axis) for axis in self._outer}
        strides = [lax.mul(row[axis], np.int32(step)) for axis, step in self._outer.items()]
        starts, flat = lax.add(functools.reduce(lax.add, strides), np.int32(self._first_start)), array.ravel()
        dnums = lax.GatherDimensionNumbers((len(grid.rows) - 1,), (), (0,))
        rows = lax.gather(flat, starts, dnums, (grid.length,), mode="clip")
        for corner in self.clipped_rows:
            start = self._start(corner)
            end = lax.slice(flat, *([min(max(n, 0), flat.size)] for n in (start, start + grid.length)))
            filler = lax.broadcast(zero, [grid.length - end.size])
            window = fence(lax.concatenate([filler, end] if start < 0 else [end, filler], 0))
            tests = (lax.eq(row[axis], np.int32(position)) for axis, position in corner.items())
            rows = grid.where(functools.reduce(lax.bitwise_and, tests), window, rows)
        return rows

    @functools.cached_property
    def _padding(self) -> list[tuple[int, int, int]]:
        """What to add to the array, or cut from it, so that it lines up with the grid."""
        padding = []
        for (axis, offset, step), size in zip(self._term.view, shape_of(self._term.atom), strict=True):
            last = 0 if axis is None else self._grid.shape[axis] - 1
            padding.append((-offset, last + offset - (size - 1) * step, step - 1))
        return padding

    def _start(self, row: Mapping[int, int]) -> int:
        """Where in the flat array the window of a row starts."""
        return self._first_start + sum(index * self._outer[axis] for axis, index in row.items())


def _strides(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
