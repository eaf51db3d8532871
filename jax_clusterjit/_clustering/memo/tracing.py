"""Traces a pure call, on copies of all that it can reach, into an `Operation`."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jax_clusterjit import _compat
from jax_clusterjit._clustering.deferral.tape import Operation
from jax_clusterjit._clustering.memo import host_values
from jax_clusterjit._clustering.memo.copies import Traced, is_unchanged
from jax_clusterjit._clustering.memo.description import Description
from jax_clusterjit._clustering.memo.parts import Opaque, rebuild
from jax_clusterjit._clustering.memo.purity import is_users_function
from jax_clusterjit._compat import ArrayImpl, KeyArray, PjitFunction, Tracer

# Tracing unrolls Python's loops. A function that grows too long is entered instead, if that can be done.
MAX_EQUATIONS = 4096
_MAX_EQUATIONS_IF_REWRITABLE = 192

# Describing this many parts of the arguments takes as long as recording one operation.
_PARTS_PER_PRIMITIVE = 8


class Trust(enum.Enum):
    """What a function does with a Python scalar or a NumPy array among its arguments."""

    JITTED = enum.auto()  # It makes a JAX array of it at once.
    LIBRARY = enum.auto()  # It computes with it through JAX alone.
    UNKNOWN = enum.auto()


def trace_flat(function: Callable[..., Any], operands: Sequence[Any]) -> Operation | None:
    def flat(*tracers: Any) -> list[Any]:
        result = function(*tracers)
        if not isinstance(result, Tracer) or any(result is tracer for tracer in tracers):
            raise Opaque
        return [result]

    jaxpr = try_trace(flat, operands)
    return jaxpr and Operation(jaxpr, eager=lambda *values: [function(*values)])


def try_trace(function: Callable[..., Sequence[Any]], operands: Sequence[Any]) -> Any:
    """The jaxpr of ``function``, if it has a pure one. An error is left for the real call to raise."""
    try:
        jaxpr = _compat.trace_to_jaxpr(function, [jax.typeof(operand) for operand in operands])
    except Exception:
        return None
    return None if jaxpr.effects or jaxpr.jaxpr.is_high else jaxpr


def agrees_with_numpy(
    function: Callable[..., Sequence[Any]], operands: Sequence[Any], call: Description, jaxpr: Any
) -> bool:
    """Whether the user's code also traces, to the same types, with the real NumPy arrays of ``call``.

    It does not if NumPy would have done the work, as in ``matrix.dot(x)``, or would have raised.
    """
    if not (call.code and call.has_numpy):
        return True
    real = {n: np.copy(operands[n]) for n in host_values.numpy_positions(call)}
    other = try_trace(lambda *tracers: function(*with_operands(tracers, [*real], [*real.values()])), operands)
    return other is not None and other.out_avals == jaxpr.out_avals


def with_operands(values: Sequence[Any], positions: Sequence[int], operands: Sequence[Any]) -> list[Any]:
    replacements = dict(zip(positions, operands, strict=True))
    return [replacements.get(position, value) for position, value in enumerate(values)]


def trace_call(
    function: Callable[..., Any], call: Description, names: tuple[str, ...], trust: Trust, varying: list[int]
) -> Operation | None:
    if not host_values.can_pass_for_tracers(call, varying):
        return None
    trust = Trust.UNKNOWN if call.has_closure else trust
    key, scalars, count = call.key, call.scalars, len(call.arrays)
    from_host = [*host_values.numpy_positions(call), *range(count, count + len(varying))]
    layout = _Result()
    first = function is operator.call and rebuild(key, call.arrays, scalars)[0]
    is_rewritable = is_users_function(first)

    def arguments(operands: Sequence[Any]) -> list[Any]:
        return rebuild(key, operands[:count], with_operands(scalars, varying, operands[count:]))

    def invoke(values: list[Any]) -> Any:
        split = len(values) - len(names)
        return function(*values[:split], **dict(zip(names, values[split:], strict=True)))

    def flat(*tracers: Any) -> list[Any]:
        values = arguments(tracers)
        _compat.limit_equations(_MAX_EQUATIONS_IF_REWRITABLE if is_rewritable else MAX_EQUATIONS)
        before = Traced().add(values)
        result = Traced(before.copied_parts()).add([invoke(values)])
        if not is_unchanged(before, values) or not _can_be_repeated(result):
            raise Opaque
        return layout.learn(result, {id(x): n for n, x in enumerate(tracers) if n not in from_host})

    def eager(*operands: Any) -> list[Any]:
        values = arguments(operands)
        known = Traced().add(values).copied_parts() if layout.has_argument else ()
        return layout.computed(Traced(known).add([invoke(values)]).arrays)

    operands = [*call.arrays, *(scalars[n] for n in varying)]
    jaxpr = try_trace(flat, operands)
    if jaxpr is None or (trust is Trust.UNKNOWN and not agrees_with_numpy(flat, operands, call, jaxpr)):
        return None
    if trust is not Trust.JITTED and not host_values.only_handed_to_jax(
        jaxpr, from_host, trust is Trust.LIBRARY
    ):
        return None
    is_undecided = trust is Trust.LIBRARY and len(from_host) == len(operands)
    if is_undecided and not _gives_jax_arrays(functools.partial(eager, *operands), jaxpr.out_avals):
        return None
    # By the time that its cluster runs, the user's classes may have changed. The jaxpr has not.
    operation = Operation(jaxpr, layout.builder(), None if call.code or trust is Trust.UNKNOWN else eager)
    is_quick_as_it_is = is_rewritable or type(first) is PjitFunction
    is_slower = is_quick_as_it_is and len(key) > _PARTS_PER_PRIMITIVE * (operation.dispatches + 2)
    return None if is_slower else operation


def _gives_jax_arrays(call: Callable[[], list[Any]], avals: Sequence[Any]) -> bool:
    """Given only host values, some of JAX's functions return a host value: ``jnp.reshape`` does."""
    try:
        return [type(x) in (ArrayImpl, KeyArray) and x.aval for x in call()] == list(avals)
    except Exception:
        return False


def _can_be_repeated(result: Traced) -> bool:
    """Whether a copy of the result will do on a later call."""
    shows_a_tracer = any("Trace" in text for text in result.texts())
    return not (shows_a_tracer or result.has_numpy or result.has_closure)


class _Result:
    """Where each array in a call's result comes from."""

    def learn(self, result: Traced, operands: dict[int, int]) -> list[Any]:
        """Takes in the traced result, and returns the arrays that the call must compute."""
        self._key, self._scalars = result.key, result.scalars
        slots = {identity: ~position for identity, position in operands.items()}
        self._computed: list[int] = []
        for position, array in enumerate(result.arrays):
            if slots.setdefault(id(array), len(self._computed)) == len(self._computed):
                self._computed.append(position)
        self._slots = [slots[id(array)] for array in result.arrays]
        self.has_argument = result.has_argument
        self._is_tuple = result.is_flat_tuple()
        return self.computed(result.arrays)

    def computed(self, arrays: Sequence[Any]) -> list[Any]:
        return [arrays[position] for position in self._computed]

    def builder(self) -> Callable[..., Any] | None:
        key, scalars, slots, has_argument = self._key, self._scalars, self._slots, self.has_argument
        if slots == list(range(len(slots))):
            if len(key) == len(slots) == 1:
                return None
            if self._is_tuple:
                return lambda results, *_: tuple(results)

        def build(results: list[Any], operands: Sequence[Any], call: Description) -> Any:
            arrays = [operands[~slot] if slot < 0 else results[slot] for slot in slots]
            return rebuild(key, arrays, scalars, call.copied_parts() if has_argument else ())[0]

        return build
