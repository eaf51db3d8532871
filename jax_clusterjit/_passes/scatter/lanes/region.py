"""A loop whose lanes never meet, and what leads up to it lane by lane."""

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
from jax_clusterjit._passes.scatter.update import UPDATES, shape_of

_MAX_STEPS, _MAX_LOOPS = 64, 4


class Step(NamedTuple):
    eqn: JaxprEqn
    lanes: axes.Lanes


@dataclasses.dataclass
class Region:
    """Its last step is the loop. The others serve nothing else."""

    steps: list[Step]

    @classmethod
    def behind(cls, loop: Step, context: Context) -> Region:
        taken = {loop.eqn: loop}
        pending = _producers(loop, context)
        heapq.heapify(pending)
        while pending and len(taken) < _MAX_STEPS and len(taken.keys() & context.bodies.keys()) <= _MAX_LOOPS:
            eqn = context.jaxpr.eqns[-heapq.heappop(pending)]
            if eqn not in taken and (step := _serving(eqn, taken, context)):
                taken[eqn] = step
                for place in _producers(step, context):
                    heapq.heappush(pending, place)
        return cls(list(taken.values())[::-1])

    @property
    def loop(self) -> Step:
        return self.steps[-1]

    @property
    def count(self) -> int:
        """The number of lanes."""
        return next(shape_of(var)[axis] for var, axis in self.loop.lanes.items())

    @functools.cached_property
    def inputs(self) -> list[tuple[Var, int | None]]:
        """What it reads, and the axis of the lanes if it has any."""
        inner = {var for eqn, _ in self.steps for var in eqn.outvars}
        reads = ((var, lanes.get(var)) for eqn, lanes in self.steps for var in variables(eqn.invars))
        return [read for read in dict.fromkeys(reads) if read[0] not in inner]


def _producers(step: Step, context: Context) -> list[int]:
    """The positions of those that make its lanes, negated so that the latest comes first."""
    eqns = [context.producer(var) for var in variables(step.eqn.invars) if var in step.lanes]
    return [-context.position(eqn) for eqn in eqns if eqn]


def _serving(eqn: JaxprEqn, taken: dict[JaxprEqn, Step], context: Context) -> Step | None:
    """``eqn`` as a step, if only the ``taken`` ones use its results and they agree on the lanes."""
    uses = [(var, taken.get(reader)) for var in eqn.outvars for reader in context.consumers(var)]
    if eqn.primitive.name not in dataflow.FUSIBLE | UPDATES | LOOPS or not kernels.is_supported(eqn):
        return None
    if any(map(context.is_output, eqn.outvars)) or not all(step for _, step in uses):
        return None
    wanted = [(var, step.lanes.get(var)) for var, step in uses if step]
    lanes = axes.follow(eqn, {var: axis for var, axis in wanted if axis is not None})
    return Step(eqn, lanes) if lanes and all(lanes.get(var) == axis for var, axis in wanted) else None
