"""Hands one run-time value down to every transfer of a jaxpr that may yet be transformed."""

from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_clusterjit import _compat
from jax_clusterjit._host.custom_rules import equation_may_transfer
from jax_clusterjit._host.evaluator import Evaluator, Values, map_devices
from jax_clusterjit._ir.bodies import bodies
from jax_clusterjit._ir.retracing import bind


class _Editor(Evaluator[None]):
    """It keeps checkpoints, and edits the transfers in custom derivatives too."""

    def __init__(self, value: Any) -> None:
        self.value = value

    @classmethod
    def apply(cls, jaxpr: ClosedJaxpr, value: Any, args: Values) -> list[Any]:
        return list(cls(value).run(jaxpr, None, args)[1])

    @classmethod
    def wrap(cls, fn: Callable[..., Any], value: Any, *args: Any) -> Any:
        """``fn(*args)``, for a function of pytrees, with its transfers edited."""
        jaxpr, result = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*args)
        return jax.tree.unflatten(jax.tree.structure(result), cls.apply(jaxpr, value, jax.tree.leaves(args)))

    def enters(self, eqn: JaxprEqn) -> bool:
        return equation_may_transfer(eqn)

    def shard_map(self, eqn: JaxprEqn, state: None, args: Values) -> tuple[None, Values]:
        body = bodies(eqn)[0].jaxpr
        return map_devices(eqn, lambda value, args: (None, self.apply(body, value, args)), self.value, args)

    def call(self, eqn: JaxprEqn, state: None, args: Values) -> tuple[None, Values]:
        name, params = eqn.primitive.name, eqn.params

        def primal(value: Any, args: Values) -> list[Any]:
            return self.apply(bodies(eqn)[0].jaxpr, value, args)

        if name == "remat2" and not params["differentiated"]:
            edited = jax.checkpoint(primal, policy=params["policy"], prevent_cse=bool(params["prevent_cse"]))
        elif name == "custom_jvp_call":
            edited = self._with_jvp(primal, eqn)
        elif name == "custom_vjp_call":
            edited = self._with_vjp(primal, eqn)
        else:
            return super().call(eqn, state, args)
        return None, edited(self.value, list(args))

    @classmethod
    def _with_jvp(cls, primal: Callable[..., Any], eqn: JaxprEqn) -> Callable[..., Any]:
        def jvp(args: Values, tangents: Values) -> Any:
            fn, operands = _over_operands(eqn, args)
            return jax.jvp(fn, operands, list(tangents[len(args) - len(operands) :]))

        edited = jax.custom_jvp(primal)
        edited.defjvp(lambda primals, tangents: cls.wrap(jvp, *primals, tangents[1]))
        return edited

    @classmethod
    def _with_vjp(cls, primal: Callable[..., Any], eqn: JaxprEqn) -> Callable[..., Any]:
        def vjp(args: Values) -> Any:
            fn, operands = _over_operands(eqn, args)
            return jax.vjp(fn, *operands)

        def forward(value: Any, args: Values) -> Any:
            results, pull_back = cls.wrap(vjp, value, args)
            return results, (value, pull_back)

        def backward(residuals: Any, cotangents: Values) -> Any:
            gradients = cls.wrap(lambda pull_back, given: pull_back(given), *residuals, cotangents)
            return None, [*[None] * eqn.params["num_consts"], *gradients]

        edited = jax.custom_vjp(primal)
        edited.defvjp(forward, backward)
        return edited


def _over_operands(eqn: JaxprEqn, args: Values) -> tuple[Callable[..., Any], list[Any]]:
    """A call with a custom derivative, as a function of all but the values that it closes over."""
    count = eqn.params["num_consts"]
    return lambda *operands: bind(eqn, *args[:count], *operands), list(args[count:])


class Masked(_Editor):
    """The transfers happen only if the value, a boolean scalar, is true."""

    def transfer(self, eqn: JaxprEqn, state: None, args: Values) -> tuple[None, Values]:
        return None, bind(eqn, jnp.logical_and(args[0], self.value), *args[1:])

    def while_predicate(self, goes_on: Any) -> Any:
        # A lane that is off receives zeros, on which a loop might never end.
        return goes_on & self.value


class _Addressed(_Editor):
    """The value is the dynamic key of the transfers that were given none."""

    def transfer(self, eqn: JaxprEqn, state: None, args: Values) -> tuple[None, Values]:
        live, key, *leaves = args
        return None, bind(eqn, live, jnp.where(key == 0, self.value, key), *leaves)


@_compat.weakref_lru_cache
def with_dynamic_key(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """``jaxpr`` with a new first input: the dynamic key of the transfers that were given none."""
    key = jax.core.ShapedArray((), jnp.uint32.dtype)
    with _compat.neutral_tracing(jaxpr.in_avals):
        return _compat.trace_to_jaxpr(
            lambda key, *args: _Addressed.apply(jaxpr, key, args), [key, *jaxpr.in_avals]
        )
