"""The stages of ``jax.jit``: a traced call, and ways to change it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
from jax.extend.core import ClosedJaxpr

from jax_clusterjit._compat.arrays import default_device, platform_of
from jax_clusterjit._compat.private import (
    JAX_VERSION,
    dispatch_registry,
    pjit,
)

# From JAX 0.12 a large closed-over array is an argument of the executable, not a part of it.
PASSES_LARGE_CONSTANTS = JAX_VERSION >= (0, 12)

# The parameters of ``jit`` that have an entry for each input or output, with the entry that asks for nothing.
_FOR_EACH_INPUT = {"in_shardings": pjit.UNSPECIFIED, "in_layouts": None, "donated_invars": False}
_FOR_EACH_OUTPUT = {"out_shardings": pjit.UNSPECIFIED, "out_layouts": None}


class Call(NamedTuple):
    """One call of a jitted function, traced but not yet lowered."""

    jitted: Any
    traced: pjit.PjitParams
    operands: list[Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def trace(cls, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """Traces as ``jitted``, a ``jax.jit`` function, would: through the same cache."""
        traced, operands = pjit._infer_params(jitted._fun, jitted._jit_info, args, kwargs)
        return cls(jitted, traced, operands, args, kwargs)

    @property
    def jaxpr(self) -> ClosedJaxpr:
        return self.traced.params["jaxpr"]

    @property
    def mesh(self) -> Any:
        """That of ``jax.set_mesh``, which may be empty."""
        return self.traced.params["ctx_mesh"]

    @property
    def shardings(self) -> list[Any]:
        """Those that its options ask for, and those to which its operands are committed."""
        params = self.traced.params
        arrays = [x for x in self.operands if not isinstance(x, jax.core.Tracer)]
        given = [getattr(x, "sharding", None) for x in arrays if getattr(x, "committed", True)]
        shardings = (*given, *params["in_shardings"], *params["out_shardings"])
        return [sharding for sharding in shardings if isinstance(sharding, jax.sharding.Sharding)]

    @property
    def platform(self) -> str:
        """That of the devices on which it would run."""
        meshes = [getattr(sharding, "mesh", None) for sharding in self.shardings]
        pairs = zip(self.shardings, meshes, strict=True)
        placed = [s.device_set for s, mesh in pairs if not isinstance(mesh, jax.sharding.AbstractMesh)]
        devices = placed[0] if placed else () if self.mesh.empty else self.mesh.devices.flat
        return platform_of(next(iter(devices), default_device()))

    def with_jaxpr(self, jaxpr: ClosedJaxpr) -> Call:
        """The same call of another jaxpr of the same type."""
        traced = self.traced._replace(params={**self.traced.params, "jaxpr": jaxpr})
        return self._replace(traced=traced)

    def with_operands(self, operands: Sequence[Any]) -> Call:
        """A call made `with_extras`, on these operands."""
        return self._replace(operands=list(operands), args=tuple(operands))

    def run(self) -> Outcome:
        """Compiles and runs the call, or binds it if a transformation is under way."""
        result, outputs, out_tree, operands, jaxpr, executable, profiler, const_args = pjit._run_python_pjit(
            self.traced, self.operands, self.jitted._fun, self.args, self.kwargs
        )
        consts = (jaxpr.consts,) if JAX_VERSION < (0, 12) else ()
        details: Any = (executable, out_tree, operands, outputs, jaxpr.effects, *consts, profiler, const_args)
        return result, pjit._get_fastpath_data(*details), pjit._need_to_rebuild_with_fdo(profiler)

    def as_traced(self) -> jax.stages.Traced:
        """The call as the first stage of JAX's ahead-of-time API."""
        traced = self.traced
        types = [pjit.convert_to_metaty(operand) for operand in self.operands]
        origin = (self.jitted._jit_info.fun_sourceinfo,) if JAX_VERSION >= (0, 11) else ()
        return jax.stages.Traced(
            types, traced.params, traced.in_tree, traced.out_tree, traced.consts, *origin
        )


Outcome = tuple[Any, Any, bool]
"""A call's result, how C++ can repeat the call alone (or ``None``), and whether it should not yet."""


def _refitted(call: Call, jaxpr: ClosedJaxpr) -> dict[str, Any]:
    """The parameters of ``call`` for a jaxpr that may have more inputs in front and more outputs behind."""
    old, params = call.jaxpr.jaxpr, dict(call.traced.params, jaxpr=jaxpr)
    for name, neutral in _FOR_EACH_INPUT.items():
        params[name] = (neutral,) * (len(jaxpr.jaxpr.invars) - len(old.invars)) + params[name]
    for name, neutral in _FOR_EACH_OUTPUT.items():
        params[name] += (neutral,) * (len(jaxpr.jaxpr.outvars) - len(old.outvars))
    return params


def with_leading_operands(call: Call, jaxpr: ClosedJaxpr, values: Sequence[Any]) -> Call:
    """``call`` of a jaxpr that takes ``values`` first, as it would take tracers that it closes over."""
    if not values:
        return call.with_jaxpr(jaxpr)
    traced = call.traced._replace(consts=[*values, *call.traced.consts], params=_refitted(call, jaxpr))
    return call._replace(traced=traced, operands=[*values, *call.operands])


def remember_leading_operands(outcome: Outcome, values: Sequence[Any]) -> Outcome:
    """Has C++ supply ``values`` itself when it repeats a call made `with_leading_operands`."""
    result, repeat, not_yet = outcome
    if repeat is None or not values:
        return outcome
    kept = list(repeat.kept_var_bitvec)
    shardings = iter(repeat.in_shardings)
    known = [*repeat.const_args, *values]
    placed = [
        _placed(value, next(shardings)) if used else value for value, used in zip(known, kept, strict=False)
    ]
    return result, repeat._replace(const_args=placed), not_yet


def _placed(value: Any, sharding: Any) -> Any:
    return value if value.sharding.is_equivalent_to(sharding, value.ndim) else jax.device_put(value, sharding)


def side_call(call: Call, jaxpr: ClosedJaxpr, numbers: Sequence[int]) -> Call:
    """A call, with the same options, of another jaxpr on some of the operands. Its result is a list."""
    params, count = call.traced.params, len(jaxpr.out_avals)
    params = {
        **params,
        "jaxpr": jaxpr,
        **{name: tuple(params[name][n] for n in numbers) for name in ("in_shardings", "in_layouts")},
        "donated_invars": (False,) * len(numbers),
        **{name: (neutral,) * count for name, neutral in _FOR_EACH_OUTPUT.items()},
    }
    traced = call.traced._replace(
        params=params,
        in_avals=tuple(jaxpr.in_avals),
        out_tree=jax.tree.structure([0] * count),
        arg_names=("",) * len(numbers),
    )
    return call._replace(traced=traced, operands=[call.operands[n] for n in numbers])


def with_extras(call: Call, jaxpr: ClosedJaxpr) -> Call:
    """``call``, without its operands, for a jaxpr with more inputs in front and more outputs behind.

    The result becomes the flat list of the outputs.
    """
    traced, leading = call.traced, len(jaxpr.in_avals) - len(call.jaxpr.in_avals)
    traced = traced._replace(
        consts=[],
        params=_refitted(call, jaxpr),
        in_avals=tuple(jaxpr.in_avals),
        in_tree=jax.tree.structure(((0,) * len(jaxpr.in_avals), {})),
        out_tree=jax.tree.structure([0] * len(jaxpr.out_avals)),
        arg_names=traced.arg_names and (*["host"] * leading, *traced.arg_names),
    )
    return Call(call.jitted, traced, [], (), {})


@dataclasses.dataclass
class _Finishing:
    """A pytree node that unflattens to ``finish(outputs)``."""

    finish: Callable[[Any], Any]
    outputs: Any


dispatch_registry.register_node(
    _Finishing, lambda node: ([node.outputs], node.finish), lambda finish, children: finish(*children), None
)


def finished_by(finish: Callable[[Any], Any], outcome: Outcome) -> Outcome:
    """``outcome`` with ``finish`` applied to its result, now and each time that C++ repeats the call."""
    result, fast_path, is_provisional = outcome
    if fast_path:
        fast_path = fast_path._replace(
            out_pytree_def=dispatch_registry.flatten(_Finishing(finish, result))[1]
        )
    return finish(result), fast_path, is_provisional
