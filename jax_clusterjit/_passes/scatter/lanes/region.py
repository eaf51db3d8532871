"""A loop whose lanes never meet, and what goes before and after it lane by lane."""

from __future__ import annotations

import dataclasses
import functools
import heapq
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jax_clusterjit._ir import Context
from jax_clusterjit._ir.bodies import LOOPS
from jax_clusterjit._ir.context import variables
from jax_clusterjit._passes.scatter import dataflow, kernels
from jax_clusterjit._passes.scatter.lanes import axes
from jax_clusterjit._passes.scatter.update import UPDATES, has_static_shape, shape_of, size_of

MIN_LANES, _MAX_LANES = 64, 1 << 30
_MAX_STEPS, _MAX_LOOPS, _MAX_AFTER, _MAX_TRIES = 64, 4, 16, 4
_BESIDE_LOOPS = dataflow.FUSIBLE | dataflow.REDUCTIONS | UPDATES


class Step(NamedTuple):
    eqn: JaxprEqn
    lanes: axes.Lanes


@dataclasses.dataclass
class Region:
    """Every step but the last serves only those after it."""

    steps: list[Step]

    @classmethod
    def around(cls, eqn: JaxprEqn, context: Context) -> Region | None:
        if not (loop := _with_lanes(eqn)):
            return None
        region = cls._behind(_summary(loop, context), context)
        return region if any(step.eqn is eqn for step in region.steps) else cls._behind(loop, context)

    @classmethod
    def _behind(cls, last: Step, context: Context) -> Region:
        taken, pending = {last.eqn: last}, sorted(_producers(last, context))
        while pending and len(taken) < _MAX_STEPS and len(taken.keys() & context.bodies.keys()) <= _MAX_LOOPS:
            eqn = context.jaxpr.eqns[-heapq.heappop(pending)]
            if eqn not in taken and (step := _serving(eqn, taken, context)):
                taken[eqn] = step
                for place in _producers(step, context):
                    heapq.heappush(pending, place)
        return cls(list(taken.values())[::-1])

    @property
    def last(self) -> Step:
        return self.steps[-1]

    @property
    def loops(self) -> list[Step]:
        return [step for step in self.steps if step.eqn.primitive.name in LOOPS]

    @property
    def count(self) -> int:
        """The number of lanes."""
        return next(shape_of(var)[axis] for var, axis in self.last.lanes.items())

    @functools.cached_property
    def inputs(self) -> list[tuple[Var, int | None]]:
        """What it reads, and the axis of the lanes if it has any."""
        inner = {var for eqn, _ in self.steps for var in eqn.outvars}
        reads = ((var, lanes.get(var)) for eqn, lanes in self.steps for var in variables(eqn.invars))
        return [read for read in dict.fromkeys(reads) if read[0] not in inner]


def _with_lanes(loop: JaxprEqn) -> Step | None:
    """Tries the longest axes of the results. The first of a sequence counts the trips."""
    if loop.primitive.name not in LOOPS or not all(map(has_static_shape, loop.outvars)):
        return None
    carried = len(dataflow.first_carries(loop))
    counts = {
        (var, axis): count
        for number, var in enumerate(loop.outvars)
        for axis, count in enumerate(shape_of(var))
        if MIN_LANES <= count < _MAX_LANES and (axis or number < carried)
    }
    if not (counts and kernels.is_supported(loop)):
        return None
    longest = heapq.nlargest(_MAX_TRIES, counts, counts.__getitem__)
    found = filter(None, (axes.follow(loop, {var: axis}) for var, axis in longest))
    return next((Step(loop, lanes) for lanes in found), None)


def _summary(loop: Step, context: Context) -> Step:
    """The step that keeps only a small part of what ``loop`` makes, such as a corner or a sum, or else it."""
    best = step = loop
    for _ in range(_MAX_AFTER):
        made = {var: step.lanes[var] for var in step.eqn.outvars if var in step.lanes}
        readers = [eqn for var in made for eqn in context.consumers(var)]
        eqn = max(readers, key=context.position, default=None)
        if not (eqn and eqn.primitive.name in _BESIDE_LOOPS and kernels.is_supported(eqn)):
            break
        if not (lanes := axes.follow(eqn, {var: made[var] for var in variables(eqn.invars) if var in made})):
            break
        step = Step(eqn, lanes)
        if 4 * size_of(eqn.outvars[0]) <= max(map(size_of, best.eqn.outvars)):
            best = step
    return best


def _producers(step: Step, context: Context) -> list[int]:
    """The positions of those that make its lanes, negated so that the latest comes first."""
    eqns = [context.producer(var) for var in variables(step.eqn.invars) if var in step.lanes]
    return [-context.position(eqn) for eqn in eqns if eqn]


def _serving(eqn: JaxprEqn, taken: dict[JaxprEqn, Step], context: Context) -> Step | None:
    """``eqn`` as a step, if only the ``taken`` ones use its results and they agree on the lanes."""
    if eqn.primitive.name not in _BESIDE_LOOPS | LOOPS or any(map(context.is_output, eqn.outvars)):
        return None
    uses = [(var, taken.get(reader)) for var in eqn.outvars for reader in context.consumers(var)]
    if not all(step for _, step in uses) or not kernels.is_supported(eqn):
        return None
    wanted = [(var, step.lanes.get(var)) for var, step in uses if step]
    lanes = axes.follow(eqn, {var: axis for var, axis in wanted if axis is not None})
    return Step(eqn, lanes) if lanes and all(lanes.get(var) == axis for var, axis in wanted) else None
