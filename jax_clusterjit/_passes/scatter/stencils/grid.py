"""The shape in which a stencil is computed: some outer axes, and rows."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_clusterjit._passes.scatter import forms
from jax_clusterjit._passes.scatter.regions import Box


@dataclasses.dataclass(frozen=True)
class Grid:
    """The axes from ``split`` on are merged into one row, or else the last is cut into ``tiles`` rows."""

    shape: tuple[int, ...]
    split: int
    tiles: int = 1

    @property
    def inner(self) -> tuple[int, ...]:
        return self.shape[self.split :]

    @property
    def length(self) -> int:
        """That of a row."""
        return math.prod(self.inner) // self.tiles

    @property
    def rows(self) -> tuple[int, ...]:
        return *self.shape[: self.split], *[self.tiles] * (self.tiles > 1), self.length

    def index(self, axis: int) -> Array:
        """The position along one axis of `rows`."""
        shape = [size if other == axis else 1 for other, size in enumerate(self.rows)]
        return lax.broadcasted_iota(jnp.int32, shape, axis)

    def spread(self, array: Array) -> Array:
        """``array``, broadcast to `rows`."""
        return lax.broadcast_in_dim(array, self.rows, range(len(self.rows) - array.ndim, len(self.rows)))

    def where(self, mask: Array, inside: Array, outside: Array) -> Array:
        return lax.select(*map(self.spread, (mask, inside, outside)))

    def select(self, box: Box, within: Box, inside: Array, outside: Array, zero: Array) -> Array:
        """A choice by position, which must be right only ``within`` a larger box.

        XLA would hoist a mask of the whole grid out of a loop. So each is a row or a column, or else
        depends on a ``zero`` that it does not know.
        """
        masks = [
            forms.is_within(self.index(axis), box[axis], self.shape[axis])
            for axis in range(self.split)
            if box[axis] != within[axis]
        ]
        if box[self.split :] != within[self.split :] and self.tiles > 1:
            places = lax.add(lax.mul(self.index(self.split), np.int32(self.length)), zero)
            places = lax.add(places, self.index(self.split + 1))
            masks.append(forms.is_within(places, box[-1], self.shape[-1]))
        elif box[self.split :] != within[self.split :]:
            table = np.zeros(self.inner, bool)
            table[np.ix_(*box[self.split :])] = True
            masks.append(jnp.asarray(table.ravel()))
        for mask in reversed(masks):
            inside = self.where(mask, inside, outside)
        return inside
