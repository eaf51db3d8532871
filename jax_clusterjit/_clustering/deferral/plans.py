"""The policy that decides whether a cluster is compiled, and the running of it either way."""

from __future__ import annotations

import collections
import contextlib
import marshal
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jax_clusterjit import _compat
from jax_clusterjit._clustering.deferral.tape import Operation, Schedule, Tape

# A smaller cluster saves so little that it must first have run often. A lone operation saves nothing.
MIN_CLUSTER_SIZE = 4
_RUNS_BEFORE_COMPILING_SMALL = 32

# The clusters that end at one line stop being compiled when they are many and were seldom run.
FREE_COMPILES = 10
RUNS_PER_COMPILE = 50

_MAX_PLANS = 1024
_MAX_SPECIALIZATIONS = 2


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A quick function that takes these positions from a list."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def bits(scalars: Any) -> bytes:
    """Python scalars in a form that tells 1 from 1.0 and 0.0 from -0.0, and finds NaN equal to NaN."""
    return marshal.dumps(scalars, 2)


class Plan:
    """The part of a tape that some of its results need."""

    def __init__(self, tape: Tape, wanted: Sequence[int]) -> None:
        self.schedule = Schedule(tape.steps, wanted)
        self.scopes = tape.scopes
        self.operations = [entry[1] for entry in self.schedule.entries]
        self.saving = sum(operation.saving for operation in self.operations)
        self.size = sum(operation.size for operation in self.operations)
        positions = sorted({~slot for entry in self.schedule.entries for slot in entry[2] if slot < 0})
        self.scalars = {n: tape.inputs[n] for n in positions if type(tape.inputs[n]) in (int, float)}
        self.arrays = [n for n in positions if n not in self.scalars]
        self.varying: frozenset[int] = frozenset()
        self.runs = 0
        self.compiles = 0
        self.can_compile = self.size > 1
        self.site: _Site | None = None
        self.executable: _Executable | None = None

    @property
    def is_new(self) -> bool:
        """Whether it has not yet run often enough. A loop had, before it came to be an operation."""
        patience = 1 if self.size >= MIN_CLUSTER_SIZE else _RUNS_BEFORE_COMPILING_SMALL
        return self.runs <= patience and not any(operation.is_loop for operation in self.operations)

    def replay(self, inputs: Sequence[Any]) -> list[Any]:
        """Runs the operations one by one, as eager JAX would have."""
        return self.schedule.run(inputs)

    def trace(self, inputs: Any) -> list[Any]:
        """Binds the operations, each in the scopes in which it was recorded."""

        def bind(number: int, operation: Operation, *operands: Any) -> list[Any]:
            names = next((nesting.names for start, nesting in reversed(self.scopes) if start <= number), ())
            with contextlib.ExitStack() as scopes:
                for name in names:
                    scopes.enter_context(jax.named_scope(name))
                return jaxpr_as_fun(operation.jaxpr)(*operands)

        with _compat.fresh_name_stack():
            return self.schedule.run(inputs, bind)

    def note_scalars(self, inputs: Sequence[Any]) -> None:
        """A scalar is a constant of the executable until it is seen to change."""
        settled = self.compiles < _MAX_SPECIALIZATIONS
        self.varying |= {n for n, x in self.scalars.items() if not settled or bits(x) != bits(inputs[n])}


class _Executable:
    """A plan, compiled. The scalars that vary travel in one array for each type."""

    def __init__(self, plan: Plan, compile_function: Callable[..., Any]) -> None:
        varying = plan.varying
        constants = {n: x for n, x in plan.scalars.items() if n not in varying}
        groups = [[n for n in sorted(varying) if type(plan.scalars[n]) is kind] for kind in (int, float)]
        groups = [group for group in groups if group]
        self._arrays = picker(plan.arrays)
        self._constants = picker(list(constants))
        self._expected = constants and bits(self._constants(_spread(constants)))
        self._groups = [(picker(group), jax.typeof(plan.scalars[group[0]]).dtype) for group in groups]

        def cluster(*operands: Any) -> list[Any]:
            inputs = constants | dict(zip(plan.arrays, operands, strict=False))
            for group, packed in zip(groups, operands[len(plan.arrays) :], strict=True):
                for index, position in enumerate(group):
                    scalar = jax.lax.index_in_dim(packed, index, keepdims=False)
                    inputs[position] = _compat.cast(scalar, packed.dtype, weak_type=True)
            return plan.trace(inputs)

        self._call = compile_function(cluster, keep_unused=True)

    def run(self, inputs: Sequence[Any]) -> list[Any] | None:
        """The results, or None if one of the constants has changed."""
        if self._expected and bits(self._constants(inputs)) != self._expected:
            return None
        if not self._groups:
            return self._call(*self._arrays(inputs))
        return self._call(*self._arrays(inputs), *[np.array(pick(inputs), t) for pick, t in self._groups])


def _spread(values: dict[int, Any]) -> list[Any]:
    return [values.get(position) for position in range(max(values, default=-1) + 1)]


class _Site:
    """A line at which clusters end."""

    def __init__(self) -> None:
        self.compiles = 0
        self.runs = 0
        self.smallest = MIN_CLUSTER_SIZE  # Of those that are compiled.

    @property
    def keeps_changing(self) -> bool:
        return self.compiles >= FREE_COMPILES and self.runs < RUNS_PER_COMPILE * self.compiles


class Plans:
    """The clusters of one best-effort function."""

    def __init__(self, compile_function: Callable[..., Any], always_compile: bool) -> None:
        self.always_compile = always_compile
        self._compile_function = compile_function
        self._plans: dict[Hashable, Plan] = {}
        # Operations that keep objects of the user's alive, and so must not outlive the function.
        self.operations: dict[Hashable, Any] = {}
        self._sites: dict[str, _Site] = collections.defaultdict(_Site)

    def for_observing(self) -> Plans:
        """Plans of their own, with this function's record of the lines at which clusters keep changing."""
        plans = Plans(self._compile_function, self.always_compile)
        plans._sites.update(self._sites)
        return plans

    def find(self, tape: Tape, wanted: tuple[int, ...]) -> Plan:
        key = (wanted, tape.scopes, *tape.steps)
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= _MAX_PLANS:
                compiled = [item for item in list(self._plans.items()) if item[1].executable]
                self._plans = dict(compiled[-_MAX_PLANS // 2 :])
            plan = self._plans[key] = Plan(tape, wanted)
        return plan

    def run_compiled(self, plan: Plan, inputs: Sequence[Any]) -> list[Any] | None:
        """The results, if the plan has been compiled for these inputs."""
        executable = plan.executable
        if executable is None:
            return None
        plan.site.runs += 1  # pyright: ignore[reportOptionalMemberAccess]
        return executable.run(inputs)

    def run(self, plan: Plan, inputs: Sequence[Any]) -> list[Any]:
        """The results of a plan that `run_compiled` declined. It is compiled now, if the policy says so."""
        plan.runs += 1
        if not (plan.can_compile or self.always_compile):
            return plan.replay(inputs)
        plan.note_scalars(inputs)
        if not self.always_compile and (plan.is_new or self.site_of(plan).keeps_changing):
            return plan.replay(inputs)
        site = self.site_of(plan)
        site.smallest = min(site.smallest, plan.size)
        site.compiles += 1
        plan.compiles += 1
        executable = _Executable(plan, self._compile_function)
        try:
            results = executable.run(inputs)
        except Exception:
            # If the fault is the user's, the replay raises it again.
            results = plan.replay(inputs)
            plan.can_compile, executable = False, None
        plan.executable = executable
        return plan.replay(inputs) if results is None else results

    def site_of(self, plan: Plan) -> _Site:
        plan.site = plan.site or self._sites[_compat.current_line()]
        return plan.site
