"""The sizes of a convolution or a sliding window, whatever the order of the axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn
from jax.lax import ConvDimensionNumbers

from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context
from jax_clusterjit._ir.bodies import LOOPS
from jax_clusterjit._passes.scatter import dataflow
from jax_clusterjit._passes.scatter.update import dtype_of, shape_of

_VECTOR = 8


class Convolution(NamedTuple):
    axes: ConvDimensionNumbers
    groups: int
    # Whether the groups are cut from the batch, and not from the channels.
    splits_batch: bool
    # These three are for one group.
    batch: int
    inputs: int
    outputs: int
    # The extents of the input, the kernel and the result, and the steps of the last two through the first.
    extents: Sequence[int]
    taps: Sequence[int]
    places: Sequence[int]
    tap_steps: Sequence[int]
    place_steps: Sequence[int]
    padding: list[tuple[int, int, int]]

    @classmethod
    def of(cls, eqn: JaxprEqn) -> Convolution:
        params, axes = eqn.params, eqn.params["dimension_numbers"]
        outputs, inputs, *taps = (shape_of(eqn.invars[1])[axis] for axis in axes.rhs_spec)
        batch, _, *places = (shape_of(eqn.outvars[0])[axis] for axis in axes.out_spec)
        groups = params["feature_group_count"] * params["batch_group_count"]
        sides = zip(params["padding"], params["lhs_dilation"], strict=True)
        return cls(
            axes,
            groups,
            params["batch_group_count"] > 1,
            batch,
            inputs,
            outputs // groups,
            [shape_of(eqn.invars[0])[axis] for axis in axes.lhs_spec[2:]],
            taps,
            places,
            params["rhs_dilation"],
            params["window_strides"],
            [(low, high, dilation - 1) for (low, high), dilation in sides],
        )

    @property
    def terms(self) -> int:
        """The products in all its sums."""
        return math.prod([self.groups, self.batch, self.inputs, self.outputs, *self.taps, *self.places])

    @property
    def share_inside(self) -> float:
        """The share of those products that are not with the padding around the input."""
        share, steps = 1.0, zip(self.tap_steps, self.place_steps, strict=True)
        for extent, taps, places, (tap_step, step), (low, _, holes) in zip(
            self.extents, self.taps, self.places, steps, self.padding, strict=True
        ):
            edges = np.array([[low], [low + (extent - 1) * (holes + 1) + 1]]) - np.arange(taps) * tap_step
            first, last = np.clip(-(-edges // step), 0, places)
            share *= float((last - first).mean()) / places
        return share

    @property
    def library_axes(self) -> ConvDimensionNumbers:
        """Channels last, which for images is NHWC and HWIO."""
        rank = len(self.taps)
        data = (0, rank + 1, *range(1, rank + 1))
        return ConvDimensionNumbers(data, (rank + 1, rank, *range(rank)), data)

    @property
    def dilation(self) -> int:
        """The places in the padded input for each of its elements."""
        return math.prod(holes + 1 for *_, holes in self.padding)

    @property
    def has_wide_kernel(self) -> bool:
        return math.prod(self.taps) > math.prod(self.places)

    @property
    def has_minor_groups(self) -> bool:
        """Whether a loop is better vectorised over the groups than along a row."""
        is_last = self.axes.lhs_spec[0 if self.splits_batch else 1] == len(self.taps) + 1
        return self.groups >= _VECTOR and (is_last or self.places[-1] < _VECTOR)

    @property
    def keeps_layout(self) -> bool:
        """Whether the result needs no transpose."""
        sizes = [self.batch, self.groups * self.outputs, *self.places]
        order = [0, *range(2, len(sizes)), 1] if self.has_minor_groups else range(len(sizes))
        axes = [self.axes.out_spec[axis] for axis in order if sizes[axis] > 1]
        other = self.outputs if self.has_minor_groups else min(self.groups, self.batch)
        return axes == sorted(axes) and other == 1


def reaches_library(eqn: JaxprEqn, context: Context) -> bool:
    """It takes only channels last, and XLA transposes to that only outside all loops and branches."""
    is_nested = any(outer.primitive.name in {*LOOPS, "cond"} for outer in dataflow.enclosing(context))
    conv = Convolution.of(eqn)
    return dtype_of(eqn.outvars[0]) == np.float32 and (conv.axes == conv.library_axes or not is_nested)


class Slide(NamedTuple):
    """How a window moves along one axis."""

    size: int
    stride: int
    places: int

    @property
    def is_tiling(self) -> bool:
        """Whether the windows abut, so that XLA reduces a reshaped array."""
        return self.size == self.stride or self.places == 1


def slides(eqn: JaxprEqn, result: Atom) -> list[Slide]:
    """One for each axis along which a reduction over windows reads several elements."""
    axes = map(Slide, eqn.params["window_dimensions"], eqn.params["window_strides"], shape_of(result))
    return [slide for slide in axes if slide.size * slide.places > 1] or [Slide(1, 1, 1)]
