"""What an ordered effect needs in order to happen exactly once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from jax_clusterjit._compat.private import (
    JAX_VERSION,
    batching,
    dispatch,
    effects,
    pe,
)

TOKENS_CROSS_PARTIAL_MAPS = JAX_VERSION >= (0, 11)
Effect = effects.Effect
batch_jaxpr: Any = batching.batch_jaxpr2
batchers: Any = batching.fancy_primitive_batchers
partial_evaluators: Any = pe.custom_partial_eval_rules
checkpoint_splitters: Any = pe.partial_eval_jaxpr_custom_rules


def register_ordered_effect(kind: type[Effect]) -> None:
    """Allows an effect in every control-flow primitive and on several devices, in program order."""
    for allowed in (
        effects.lowerable_effects,
        effects.control_flow_allowed_effects,
        effects.custom_derivatives_allowed_effects,
        effects.remat_allowed_effects,
        effects.ordered_effects,
        effects.shardable_ordered_effects,
    ):
        allowed.add_type(kind)


def lanes_first(axis_data: Any, value: Any, axis: int | None) -> Any:
    """An operand of a batching rule, with the mapped axis in front."""
    return batching.bdim_at_front(value, axis, axis_data.size, axis_data.explicit_mesh_axis)


def known_part(closed: ClosedJaxpr, unknown_in: list[bool], unknown_out: list[bool]) -> ClosedJaxpr:
    """What computes the known outputs from the known inputs, with every effect that needs no others."""
    never = jax.checkpoint_policies.nothing_saveable
    known = pe.partial_eval_jaxpr_custom(closed.jaxpr, unknown_in, True, unknown_out, True, never)[0]
    return ClosedJaxpr(known.replace(outvars=known.outvars[: unknown_out.count(False)]), closed.consts)


def forget_failed_call() -> None:
    """Keeps ``jax.effects_barrier``, and the exit of Python, from raising the error of a call again."""
    dispatch.runtime_tokens.output_runtime_tokens.clear()


def around_ordered_calls(effect: Effect, before: Callable[[], None], after: Callable[..., None]) -> None:
    """Makes each call of a program with ``effect`` wait for it, between ``before()`` and ``after(error)``.

    JAX would instead pass a token from each such call to the next, and with it the failure of one.
    """
    token_set: Any = dispatch.RuntimeTokenSet
    get_token, set_token = token_set.get_token_input, token_set.set_token_result

    def get_fresh_token(tokens: Any, wanted: Effect, devices: Any) -> Any:
        if wanted is effect:
            tokens.current_tokens.pop(effect, None)
            before()
        return get_token(tokens, wanted, devices)

    def await_token(tokens: Any, given: Effect, token: Any) -> None:
        if given is not effect:
            return set_token(tokens, given, token)
        failure = None
        try:
            token.block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            forget_failed_call()
            failure = error
        after(failure)

    token_set.get_token_input, token_set.set_token_result = get_fresh_token, await_token
