"""A program that is ready to run, and the call of a `jit` function that runs it."""

import collections
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jax_clusterjit import _compat
from jax_clusterjit._compat import Call
from jax_clusterjit._interpreter import pipeline
from jax_clusterjit._interpreter.evaluator import Evaluator
from jax_clusterjit._interpreter.transfer import to_jax, to_numpy
from jax_clusterjit._ir.bodies import register_call
from jax_clusterjit._numpy import arrays
from jax_clusterjit._passes.layout_assignment import assign_layout


class Executable:
    """``jaxpr`` after every pass but those named in ``without``, with a kernel for each equation."""

    def __init__(self, jaxpr: ClosedJaxpr, without: Collection[str] = ()) -> None:
        pure, self._refs, self._replaces = _compat.without_refs(jaxpr)
        layout = assign_layout(pipeline.optimize(pure, without), reuse="layout assignment" not in without)
        self._function = Evaluator().function(layout)
        self._in_avals, self._out_avals, self._owned = pure.in_avals, pure.out_avals, layout.owned

    def __call__(self, operands: Sequence[Any], shardings: Sequence[Sharding | None] = ()) -> list[Any]:
        """The outputs as JAX arrays."""
        operands, outputs = [*operands, *self._refs], []
        with np.errstate(all="ignore"):
            values = self._function(*map(to_numpy, operands, self._in_avals))
        for number, value in enumerate(values):
            aval, replaced = self._out_avals[number], self._replaces[number]
            # JAX may adopt the memory, which must then be no argument's, constant's or other output's.
            value = value if number in self._owned else arrays.copy(value)
            if replaced is None:
                outputs.append(to_jax(value, aval, shardings[number] if shardings else None))
            else:
                ref = operands[replaced]
                _compat.overwrite(ref, to_jax(value, aval, ref.sharding if ref.committed else None))
        return outputs


_executable = _compat.weakref_lru_cache(Executable)


def run(call: Call) -> Any:
    """The result of a call, made eagerly or under a transformation."""
    operands, params = call.operands, call.traced.params
    for operand in operands:
        _compat.check_argument(operand)
    if _compat.is_eager():
        outputs = _run(call.jaxpr, operands, params)
        if any(params["donated_invars"]):
            _delete_donated(operands, params["donated_invars"], call.jaxpr.out_avals)
    else:
        outputs = _compat.bind_call(_INTERPRETED, call.jaxpr, *operands)
    return call.traced.out_tree.unflatten(outputs)


def _run(jaxpr: ClosedJaxpr, operands: Sequence[Any], params: dict[str, Any] | None = None) -> list[Any]:
    placed = [x for x in operands if getattr(x, "committed", False)]
    asked = params["out_shardings"] if params else [None] * len(jaxpr.out_avals)
    mesh = params["ctx_mesh"] if params else None
    given = [s for s in params["in_shardings"] if isinstance(s, Sharding)] if params else []
    shardings = ()
    if placed or given or (mesh and not mesh.empty) or any(isinstance(s, Sharding) for s in asked):
        around = [*given, *(x.sharding for x in placed), *(s for s in asked if isinstance(s, Sharding))]
        around += [NamedSharding(mesh, PartitionSpec())] if mesh and not mesh.empty else []
        home = max(around, key=lambda sharding: sharding.num_devices)
        pairs = zip(asked, jaxpr.out_avals, strict=True)
        shardings = [s if isinstance(s, Sharding) else _sharding(aval, home) for s, aval in pairs]
    outputs = _executable(jaxpr)(operands, shardings)
    if jax.debug_nans.value or jax.debug_infs.value:
        _check_finite(outputs)
    return outputs


def _check_finite(outputs: Sequence[Any]) -> None:
    for x in (
        np.asarray(x) for x in outputs if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact)
    ):
        if jax.debug_nans.value and np.isnan(x).any():
            raise FloatingPointError(
                "invalid value (nan) in an interpreted result. cj.find_nan says where it was born."
            )
        if jax.debug_infs.value and np.isinf(x).any():
            raise FloatingPointError("invalid value (inf) in an interpreted result.")


def _sharding(aval: Any, home: Sharding) -> Sharding | None:
    """A result lies on the devices of the call, and is split only as far as its type says."""
    if isinstance(home, NamedSharding) and hasattr(aval, "sharding"):
        return NamedSharding(home.mesh, aval.sharding.spec if any(aval.sharding.spec) else PartitionSpec())
    return home if home.num_devices == 1 else None


def _delete_donated(operands: Sequence[Any], donated: Sequence[bool], out_avals: Sequence[Any]) -> None:
    """As on XLA, a donated array is spent if a result could have taken its place."""
    places = collections.Counter(map(arrays.Type.of, out_avals))
    for operand, is_donated in zip(operands, donated, strict=True):
        if is_donated and isinstance(operand, jax.Array) and places[kind := arrays.Type.of(operand)]:
            places[kind] -= 1
            operand.delete()


# Under ``grad`` or ``vmap`` the call stays in this primitive, so the transformed program is
# interpreted too. Under an outer jit it is compiled with its caller.
_INTERPRETED = _compat.call_primitive(
    "clusterjit_interpreted",
    lambda ctx, *args, call_jaxpr, **_: _compat.lower_in_place(ctx, call_jaxpr, *args),
)
_compat.define_call(_INTERPRETED, _run)
register_call(_INTERPRETED)
