"""Decides, for each kind of call, whether and how it is padded."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.core
import numpy as np

from jax_clusterjit import _compat
from jax_clusterjit._cache import GuaranteedConstants, User
from jax_clusterjit._cache.key import placement
from jax_clusterjit._compat import Outcome, symbols_in, type_of
from jax_clusterjit._dynamic.plan import Plan, Program, at_sizes, is_padded
from jax_clusterjit._dynamic.policy import CALLS_OF_A_SOLE_SIZE
from jax_clusterjit._dynamic.specs import Match, Specs
from jax_clusterjit._dynamic.tracing import Fallback, SymbolicTrace, whole_function
from jax_clusterjit._ir.context import is_plain_array
from jax_clusterjit._options import Options
from jax_clusterjit._passes import padding

_MAX_PLANS = 4096
_MAX_SIGNATURES = 256
# A function that branches on its sizes in more ways than this is compiled for exact shapes.
_MAX_TRACES = 32
_KEPT_OPTIONS = ("compiler_options", "keep_unused")


class DynamicShapes:
    """The plans, traces and padded programs of one function."""

    def __init__(
        self,
        jitted: Any,
        options: Options,
        constants: GuaranteedConstants | None,
        dispatch: User,
        compile_function: Callable[[Callable[..., Any], Options], Program],
    ) -> None:
        self._jitted, self._options = jitted, options
        self._constants, self._dispatch, self._compile = constants, dispatch, compile_function
        self._specs = Specs(jitted, options.dynamic_shapes)
        self._lock, self._calls = threading.RLock(), itertools.count(1)
        # Each of these gives a list that starts empty, and that the caller fills.
        self._plans = functools.lru_cache(_MAX_PLANS)(lambda *key: [])
        self._traces = functools.lru_cache(_MAX_SIGNATURES)(lambda *key: [])
        self._programs: weakref.WeakSet[Program] = weakref.WeakSet()

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome | None:
        """Runs a call padded, unless it should run on its exact shapes."""
        if not _compat.is_eager():  # The transformation needs the exact shapes.
            self._specs.match(args, kwargs)
            return None
        plan, operands = self.plan(args, kwargs)
        # A NaN in the padding, or a copy to the host, would be reported as the user's.
        if isinstance(plan, Fallback) or plan.calls_left <= 0 or _compat.is_inspected():
            return None
        plan.calls_left -= 1
        if next(self._calls) == CALLS_OF_A_SOLE_SIZE and self._plans.cache_info().currsize == 1:
            plan.calls_left = 0
        if plan.calls_left <= 0:  # C++ has noted that such calls need Python. From now on they do not.
            self._dispatch.forget()
        return plan.run(operands), None, False

    def plan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Plan | Fallback, list[Any]]:
        """How to run calls of this kind, and the operands of this one."""
        signature, operands = _compat.parse_arguments(self._jitted, args, kwargs)
        try:
            known = self._plans(signature, _compat.trace_context(), *map(_compat.kind_of, operands))
        except (TypeError, ValueError):  # JAX has a better message, which the exact call raises.
            return whole_function(self._jitted, "an argument is neither an array nor hashable"), operands
        if not known:
            with self._lock:
                known.append(plan := self._make_plan(args, kwargs, signature, operands))
            if isinstance(plan, Fallback) and jax.config.jax_explain_cache_misses:  # pyright: ignore[reportAttributeAccessIssue]
                logging.getLogger("jax_clusterjit").warning("dynamic_shapes cannot pad %s at %s: %s", *plan)
        return known[0], operands

    def forget(self) -> None:
        with self._lock:
            for program in self._programs:
                program.clear()
            self._plans.cache_clear()
            self._traces.cache_clear()

    def _make_plan(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], signature: Hashable, operands: Sequence[Any]
    ) -> Plan | Fallback:
        match = self._specs.match(args, kwargs)
        types, placements = list(map(type_of, operands)), list(map(placement, operands))
        shapes = self._operand_shapes(args, kwargs, match, types)
        constants = self._constants.operand_numbers(args, kwargs) if self._constants else []
        # The size of a guaranteed constant rarely changes either, and work on it must not be masked.
        names = {name for number in constants for size in shapes[number] for name in symbols_in(size)}
        pinned = {name: match.sizes[name] for name in sorted(names)}
        sizes = {name: size for name, size in match.sizes.items() if name not in pinned}
        if reason := self._obstacle(sizes, placements):
            return whole_function(self._jitted, reason)

        kinds = tuple(
            (shape, aval.update(shape=(0,) * len(shape))) if any(map(symbols_in, shape)) else aval
            for shape, aval in zip(shapes, types, strict=True)
        )
        traces = self._traces(signature, kinds, tuple(pinned.items()), _compat.trace_context())
        trace = next((trace for trace in traces if trace.serves(sizes)), None)
        if trace is None:
            if len(traces) == _MAX_TRACES:
                return whole_function(self._jitted, "it branches on its sizes in too many ways")
            traces.append(trace := SymbolicTrace(self._jitted, args, kwargs, match, pinned))
        capacities = trace.fallback or trace.capacities(sizes)
        if isinstance(capacities, Fallback):
            return capacities
        key = tuple(capacities.values())
        if key not in trace.programs:
            program = self._compile(
                trace.padded(capacities), self._padded_options(trace, constants, len(key))
            )
            trace.fallback = self._check(program, trace, capacities)
            if trace.fallback:
                return trace.fallback
            trace.programs[key] = program
            self._programs.add(program)
        return Plan(trace, trace.programs[key], sizes, capacities, placements)

    def _padded_options(self, trace: SymbolicTrace, constants: Sequence[int], size_count: int) -> Options:
        """Those of a function that takes so many sizes and then the flat operands."""
        jit = {name: value for name, value in self._options.jit.items() if name in _KEPT_OPTIONS}
        operands = zip(trace.jaxpr.in_avals, trace.traced.params["donated_invars"], strict=True)
        jit["donate_argnums"] = [
            number
            for number, (aval, is_donated) in enumerate(operands, size_count)
            if is_donated and not is_padded(aval)
        ]
        return dataclasses.replace(
            self._options,
            guaranteed_const_argnums=tuple(number + size_count for number in constants),
            guaranteed_const_argnames=(),
            dynamic_shapes=None,
            jit=jit,
        )

    def _check(self, program: Program, trace: SymbolicTrace, capacities: dict[str, int]) -> Fallback | None:
        """Traces the padded program, to learn whether everything in it can be padded."""
        for aval in filter(is_padded, (*trace.jaxpr.in_avals, *trace.jaxpr.out_avals)):
            if not (type(aval) is jax.core.ShapedArray and is_plain_array(at_sizes(aval, capacities))):
                return whole_function(self._jitted, f"NumPy cannot pad or cut a {aval}")
        operands = [at_sizes(aval, capacities) if is_padded(aval) else aval for aval in trace.jaxpr.in_avals]
        try:
            program.trace((*[np.int32(0)] * len(capacities), *map(_struct, operands)), {})
        except padding.NoRule as error:
            return Fallback(error.primitive, error.source, str(error))
        return None

    def _operand_shapes(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], match: Match, types: Any
    ) -> list[Any]:
        shapes = [getattr(aval, "shape", ()) for aval in types]
        for where, numbers in _compat.operands_by_argument(self._jitted, args, kwargs).items():
            if where in match.shapes:
                shapes[numbers.start : numbers.stop] = match.shapes[where]
        return shapes

    def _obstacle(self, sizes: dict[str, int], placements: Sequence[Any]) -> str | None:
        if self._options.interpreted:
            return "the interpreter compiles nothing"
        if not sizes:
            return "no size is dynamic, apart from those of guaranteed constants"
        if min(sizes.values()) < 2:
            return "an axis of size 0 or 1 follows other rules than a longer one"
        for option in ("in_shardings", "out_shardings", "device", "backend"):
            if self._options.jit.get(option) is not None:
                return f"padded arrays cannot follow the option {option}"
        if not jax.sharding.get_abstract_mesh().empty or any(
            not isinstance(sharding, _compat.SingleDeviceSharding | None) for sharding in placements
        ):
            return "arrays on a mesh are not padded"
        return None


def _struct(aval: Any) -> Any:
    is_array = type(aval) is jax.core.ShapedArray
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type) if is_array else aval
