"""A pure jaxpr with the values of its inputs: what a report analyses, or runs under watch."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jax_clusterjit import _compat
from jax_clusterjit._interpreter import Evaluator
from jax_clusterjit._interpreter.callbacks import EFFECTS
from jax_clusterjit._interpreter.transfer import to_numpy
from jax_clusterjit._ir import contains
from jax_clusterjit._passes.call_graph import flatten_call_graph
from jax_clusterjit._passes.layout_assignment import assign_layout


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or (
        isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSU"
    )


class Program(NamedTuple):
    jaxpr: ClosedJaxpr
    # An input that was given only as a shape is ``None``.
    values: Sequence[Any]
    input_names: Sequence[str]
    output_names: Sequence[str]
    # Whether a run changes a ref or calls Python. The last outputs are the refs' new contents.
    has_effects: bool = False

    @classmethod
    def traced(cls, call: _compat.Call) -> "Program":
        jaxpr, refs, replaces = _compat.without_refs(call.jaxpr)
        values = [
            None if isinstance(x, jax.ShapeDtypeStruct) else to_numpy(x, aval)
            for x, aval in zip([*call.operands, *refs], jaxpr.in_avals, strict=True)
        ]
        has_refs = any(replaced is not None for replaced in replaces)
        if has_refs:  # The function itself will overwrite them.
            values = [x if x is None else x.copy() for x in values]
        names = list(call.traced.arg_names or ())
        inputs = [*["a constant"] * (len(call.operands) - len(names)), *names, *["a ref"] * len(refs)]
        results = call.traced.out_tree.unflatten(range(call.traced.out_tree.num_leaves))
        outputs = [
            *by_path("result", results),
            *(inputs[number] for number in replaces if number is not None),
        ]
        return cls(jaxpr, values, inputs, outputs, has_refs or bool(jaxpr.effects))

    @classmethod
    def recorded(cls, fun: Callable[..., Any], args: Any, kwargs: Any) -> "Program":
        """The operations of one eager run. What came from Python or from a callback is a constant."""
        tape = _Tape()
        given = by_path("args", args, is_array) | by_path("kwargs", kwargs, is_array)
        invars = [tape.define(x, Var(jax.typeof(x))) for x in given.values()]
        with _compat.Observer(tape.record).watching():
            results = by_path("result", fun(*args, **kwargs), lambda leaf: isinstance(leaf, jax.Array))
        outvars = list(map(tape.read, results.values()))
        nothing = _compat.trace_to_jaxpr(lambda: [], [])
        jaxpr = _compat.build_jaxpr(nothing, tape.consts, invars, tape.eqns, outvars)
        values = list(map(to_numpy, given.values(), jaxpr.in_avals))
        return cls(jaxpr, values, list(given), list(results), tape.has_effects or contains(jaxpr, EFFECTS))

    def require_values(self, report: str) -> "Program":
        if missing := [name for name, x in zip(self.input_names, self.values, strict=True) if x is None]:
            raise TypeError(
                f"{report} runs the function, so it needs an array for {missing[0]}, not only a shape."
            )
        return self

    def watched(self, evaluator: Evaluator, *, reuse: bool = False) -> Callable[..., Sequence[Any]]:
        """The function that ``evaluator`` makes of it, in which each call site has its own equations."""
        function = evaluator.function(assign_layout(flatten_call_graph(self.jaxpr), reuse=reuse))
        return np.errstate(all="ignore")(function)


def by_path(root: str, tree: Any, keep: Callable[[Any], bool] = lambda leaf: True) -> dict[str, Any]:
    return {
        root + jax.tree_util.keystr(path): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
        if keep(leaf)
    }


class _Tape:
    """Joins eager operations into a jaxpr, by the identity of the arrays that pass between them."""

    def __init__(self) -> None:
        self.eqns: list[JaxprEqn] = []
        self.has_effects = False
        self.consts: dict[Var, Any] = {}
        self._variables: dict[int, tuple[weakref.ref[Any], Var]] = {}

    def define(self, value: Any, var: Var) -> Var:
        if isinstance(value, jax.Array | np.ndarray):
            self._variables[id(value)] = weakref.ref(value), var
        return var

    def read(self, value: Any) -> Var:
        known = self._variables.get(id(value))
        if known and known[0]() is value:
            return known[1]
        var = Var(jax.typeof(value))
        self.consts[var] = value.copy() if isinstance(value, np.ndarray) else value
        return self.define(value, var) if isinstance(value, jax.Array) else var

    def record(self, eqn: JaxprEqn, operands: Sequence[Any], results: Sequence[Any]) -> None:
        if eqn.primitive.name in EFFECTS or any(isinstance(x, jax.Ref) for x in (*operands, *results)):
            self.has_effects = True
            return
        self.eqns.append(eqn.replace(invars=list(map(self.read, operands))))
        for result, var in zip(results, eqn.outvars, strict=True):
            self.define(result, var)
