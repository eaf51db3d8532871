"""Turns a program into a Python function that calls one kernel for each equation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jax_clusterjit import _compat, _numpy
from jax_clusterjit._interpreter import callbacks, control_flow, mesh
from jax_clusterjit._interpreter.source import define, listed
from jax_clusterjit._interpreter.transfer import to_numpy
from jax_clusterjit._ir import source_line
from jax_clusterjit._ir.bodies import CALLS
from jax_clusterjit._numpy import Kernel, arrays
from jax_clusterjit._numpy.arrays import Type
from jax_clusterjit._passes.layout_assignment import Layout, Step, assign_layout

Function = Callable[..., Sequence[Any]]

_CONTROL_FLOW = control_flow.RULES | {"shard_map": mesh.shard_map}
_EFFECTS = callbacks.RULES | mesh.COLLECTIVES
_KEY_OPERATIONS = frozenset({"random_seed", "random_split", "random_fold_in", "random_bits"})

# Calls that the passes do not enter, by the parameter that holds their body.
_OPAQUE_CALLS = {
    "call": ("call_jaxpr",),
    "composite": ("call_jaxpr", "jaxpr"),
    "linear_call": ("callee",),
    "remat_opt": ("fwd_jaxpr",),
    "xla_metadata_call": ("jaxpr",),
}

# Diffrax, Lineax and Optimistix are built on these modules' primitives, whose ``impl`` is a JAX function.
_EQUINOX_PRIMITIVES = (
    "equinox._unvmap",
    *(f"equinox.internal.{name}" for name in ("_loop", "_nontraceable", "_primitive")),
)


class Evaluator:
    """A report watches a run by overriding `operation`, `control` or `body`."""

    def __init__(self) -> None:
        self._functions: dict[int, tuple[Layout, Function]] = {}
        self._callers: list[JaxprEqn] = []

    def function(self, layout: Layout) -> Function:
        """A function from the NumPy values of the inputs to those of the outputs."""
        if id(layout) not in self._functions:
            self._functions[id(layout)] = layout, self._write(layout)
        return self._functions[id(layout)][1]

    def operation(self, step: Step) -> Kernel:
        """The kernel of an equation without bodies."""
        eqn, name = step.eqn, step.eqn.primitive.name
        if name in _EFFECTS:
            return _EFFECTS[name](eqn)
        if name in _OPAQUE_CALLS:
            return self._call(
                eqn, _compat.close(next(filter(None, map(eqn.params.get, _OPAQUE_CALLS[name]))))
            )
        if _numpy.has_rule(eqn) and (name not in _KEY_OPERATIONS or _compat.uses_default_generator(eqn)):
            try:
                return _numpy.kernel(eqn, step.into)
            except NotImplementedError as error:
                raise self._unsupported(eqn, f", because {error}") from None
        if definition := _compat.definition(eqn) or _equinox_definition(eqn):
            return self._call(eqn, _trace(eqn, definition))
        raise self._unsupported(eqn)

    def control(self, step: Step) -> Kernel:
        """The kernel of a call, a branch or a loop."""
        name = step.eqn.primitive.name
        return self.body(step, 0) if name in CALLS else _CONTROL_FLOW[name](self, step)

    def body(self, step: Step, number: int) -> Function:
        """The function for one of the bodies of an equation."""
        self._callers.append(step.eqn)
        try:
            return self.function(step.callees[number])
        finally:
            self._callers.pop()

    # Makes the array in which a scan stacks its results.
    allocate: Callable[..., Any] = staticmethod(arrays.empty)
    # Keeps the old carry in those lanes of a batched loop that have ended.
    merge: Callable[..., Any] = staticmethod(control_flow.merge_lanes)

    def _call(self, eqn: JaxprEqn, jaxpr: ClosedJaxpr) -> Kernel:
        """To a report, ``jaxpr`` is one operation."""
        inner = Evaluator()
        inner._callers = [*self._callers, eqn]
        function = inner.function(assign_layout(jaxpr))
        return function if eqn.primitive.multiple_results else lambda *xs: function(*xs)[0]

    def _unsupported(self, eqn: JaxprEqn, reason: str = "") -> NotImplementedError:
        located = next(filter(_compat.user_frame, [eqn, *reversed(self._callers)]), eqn)
        return NotImplementedError(
            f"The interpreter has no rule for the primitive {eqn.primitive.name!r}, used at "
            f'{source_line(located)}{reason}. Run this function without backend="interpreter".'
        )

    def _write(self, layout: Layout) -> Function:
        """Python's own variables are the environment: no look-up of ours costs as little."""
        namespace: dict[str, Any] = {"copy": arrays.copy}
        names = {var: f"v{number}" for number, var in enumerate(layout.inputs)}

        def bind(value: Any) -> str:
            namespace[name := f"g{len(namespace)}"] = value
            return name

        def read(atom: Any, beside_arrays: bool = False) -> str:
            if isinstance(atom, Var) and atom in names:
                return names[atom]
            value = atom.val if isinstance(atom, Literal) else layout.consts[atom]
            value = to_numpy(np.array(value) if isinstance(value, np.ndarray) else value, atom.aval)
            # A ufunc takes an array of rank 0 more quickly than a scalar, and an operator does not.
            return bind(np.asarray(value) if beside_arrays else value)

        lines = []
        for step in layout.steps:
            eqn = step.eqn
            kernel = bind(self.control(step) if step.callees else self.operation(step))
            is_ufunc = isinstance(namespace[kernel], np.ufunc)
            operands = [read(atom, is_ufunc) for atom in eqn.invars]
            call = (
                f"{kernel}({listed(f'copy({x})' if n in step.copied else x for n, x in enumerate(operands))})"
            )
            results = [names.setdefault(var, f"v{len(names)}") for var in eqn.outvars]
            target = f"[{listed(results)}]" if eqn.primitive.multiple_results else results[0]
            lines.append(f"{target} = copy({call})" if step.detached else f"{target} = {call}")
            if freed := [names[var] for var in step.dead if var in names and Type.of(var.aval).shape]:
                lines.append(f"del {listed(freed)}")
        lines.append(f"return ({listed(map(read, layout.outputs))})")
        return define([names[var] for var in layout.inputs], lines, namespace)


def _equinox_definition(eqn: JaxprEqn) -> Callable[..., Any] | None:
    impl = eqn.primitive.impl
    is_known = (getattr(impl, "__module__", None) or "").startswith(_EQUINOX_PRIMITIVES)
    return functools.partial(impl, **eqn.params) if is_known else None


def _trace(eqn: JaxprEqn, definition: Callable[..., Any]) -> ClosedJaxpr:
    avals = [jax.core.ShapedArray(a.aval.shape, a.aval.dtype) for a in eqn.invars]  # pyright: ignore[reportAttributeAccessIssue]
    with _compat.neutral_tracing(avals), jax.disable_jit(False):
        return _compat.trace_to_jaxpr(lambda *xs: jax.tree.leaves(definition(*xs)), avals)
