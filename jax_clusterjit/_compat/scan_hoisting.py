"""Before JAX 0.12, ``grad`` moves what does not vary out of a ``scan``, even if it has effects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_clusterjit._compat.jaxprs import scan_arity
from jax_clusterjit._compat.ordered_effects import checkpoint_splitters
from jax_clusterjit._compat.private import JAX_VERSION, core, loops, pe, util


def keep_in_scan(is_kept: Callable[[ClosedJaxpr], bool]) -> None:
    """Stops ``grad`` from hoisting anything out of these bodies."""
    if JAX_VERSION >= (0, 12):
        return
    old_loops: Any = loops
    hoist, split = old_loops._scan_known_hoisting, checkpoint_splitters[loops.scan_p]

    def hoist_unless_kept(body: ClosedJaxpr, consts: Any, num_residuals: int, *rest: Any) -> Any:
        if is_kept(body):
            return body, list(consts), [False] * num_residuals, []
        return hoist(body, consts, num_residuals, *rest)

    def split_unless_kept(saveable: Any, unknown: Any, available: Any, eqn: JaxprEqn) -> Any:
        return (_split_scan if is_kept(eqn.params["jaxpr"]) else split)(saveable, unknown, available, eqn)

    old_loops._scan_known_hoisting = hoist_unless_kept
    checkpoint_splitters[loops.scan_p] = split_unless_kept


def _split_scan(saveable: Any, unknown: Sequence[bool], available: Sequence[bool], eqn: JaxprEqn) -> Any:
    """Splits a checkpointed ``scan`` into a forward loop, which stacks the residuals, and a replay."""
    closed, (num_consts, num_carry) = eqn.params["jaxpr"], scan_arity(eqn)
    carry, unknown = slice(num_consts, num_consts + num_carry), list(unknown)
    while True:
        forced = unknown[carry] + [False] * (len(eqn.outvars) - num_carry)
        forward, replay, unknown_out, available_out, num_residuals = pe.partial_eval_jaxpr_custom(
            closed.jaxpr, unknown, True, forced, True, saveable
        )
        if unknown_out[:num_carry] == unknown[carry]:
            break
        unknown[carry] = unknown_out[:num_carry]
    replay = ClosedJaxpr(replay, closed.consts)
    stacked = [
        core.Var(core.unmapped_leading_aval(eqn.params["length"], a)) for a in replay.in_avals[:num_residuals]
    ]
    replay = pe.move_binders_to_back(replay, [True] * num_residuals + [False] * len(eqn.invars))

    def scan(body: Any, invars: Any, outvars: Any, consts: int, carried: int) -> JaxprEqn:
        sizes: dict[str, Any] = {"num_consts": consts, "num_carry": carried}
        if JAX_VERSION >= (0, 11):
            groups = (consts, carried, len(invars) - consts - carried), (carried, len(outvars) - carried)
            ft = loops.ft
            ft_in, ft_out = (ft.pack(tuple(map(ft.nones, group))) for group in groups)
            sizes = {"ft_in": ft_in, "ft_out": ft_out}
        params = {**eqn.params, **sizes, "jaxpr": body}
        return eqn.replace(
            invars=invars, outvars=outvars, params=params, effects=core.eqn_effects(body, invars)
        )

    known_in, known_out = (
        util.partition_list(unknown, eqn.invars)[0],
        util.partition_list(unknown_out, eqn.outvars)[0],
    )
    known_sizes = unknown[:num_consts].count(False), unknown[carry].count(False)
    missing = [atom for atom in util.partition_list(available, eqn.invars)[0] if isinstance(atom, core.Var)]
    return (
        scan(ClosedJaxpr(forward, closed.consts), known_in, [*known_out, *stacked], *known_sizes),
        scan(replay, [*eqn.invars, *stacked], eqn.outvars, num_consts, num_carry),
        unknown_out,
        available_out,
        [*missing, *stacked],
    )
