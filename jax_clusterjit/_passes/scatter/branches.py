"""A ``cond`` becomes forms in which XLA does not copy the arrays that it updates."""

import functools
from typing import Any

from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun

from jax_clusterjit import _compat
from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._passes.scatter import cost, masking
from jax_clusterjit._passes.scatter.buffers import reused_operands
from jax_clusterjit._passes.scatter.fence import fence_p
from jax_clusterjit._passes.scatter.judge import Judge
from jax_clusterjit._passes.scatter.update import has_static_shape, zeros_like


def choice_to_select(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    """``cond(p, lambda: x.at[i].set(v), lambda: x)``, with the update made before it, is a select to mask."""
    if not _is_plain_cond(eqn) or len(eqn.params["branches"]) != 2:
        return None
    insides = list(map(Context, eqn.params["branches"]))
    chosen: dict[int, list[int]] = {}
    for number, result in enumerate(eqn.outvars):
        # In a ``shard_map``, a select would vary over the devices wherever its predicate does.
        if not _varying(eqn.invars[0]) <= _varying(result):
            continue
        given = [inside.input_number(inside.jaxpr.jaxpr.outvars[number]) for inside in insides]
        if len(places := [1 + place for place in given if place is not None]) == 2:
            first, second = (eqn.invars[place] for place in places)
            updates = masking.updates_between(first, second, context)
            updates = updates or masking.updates_between(second, first, context)
            if updates and judge.would_accept([first], cost.updates.undoing(updates, 0, context), context):
                chosen[number] = places
    if not chosen:
        return None
    kept = [number for number in range(len(eqn.outvars)) if number not in chosen]
    branches = [
        jaxpr_as_fun(_compat.edit(body, outvars=[body.jaxpr.outvars[number] for number in kept]))
        for body in eqn.params["branches"]
    ]

    def compute(*operands: Array) -> list[Array]:
        results = dict(zip(kept, lax.switch(operands[0], branches, *operands[1:]), strict=True))
        for number, places in chosen.items():
            results[number] = lax.select_n(operands[0], *(operands[place] for place in places))
        return [results[number] for number in sorted(results)]

    return Replacement(compute, eqn.invars)


def branches_to_loops(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    """Each branch is a loop of one trip or none, which XLA runs in place."""
    if not _is_plain_cond(eqn) or not (buffers := reused_operands(eqn)):
        return None
    arrays = [
        eqn.outvars[n] for n, place in buffers.items() if judge.may_overwrite(eqn.invars[place], eqn, context)
    ]
    estimate = cost.loops.branching(eqn, arrays, context)
    if not judge.accepts_routine("branches_to_loops", eqn, estimate, context):
        return None
    return Replacement(functools.partial(_in_loops, eqn, buffers), eqn.invars)


def _in_loops(cond: JaxprEqn, buffers: dict[int, int], which: Array, *operands: Array) -> list[Array]:
    carried = {id(cond.invars[place]): number for number, place in buffers.items()}

    def run(branch: ClosedJaxpr, state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        is_due, results = state
        pairs = list(zip(cond.invars[1:], operands, strict=True))
        # XLA would move out of the loop whatever does not depend on its trip.
        is_due, *others = fence_p.bind(is_due, *(x for atom, x in pairs if id(atom) not in carried))
        remaining = iter(others)
        inputs = [results[carried[id(atom)]] if id(atom) in carried else next(remaining) for atom, _ in pairs]
        return ~is_due, jaxpr_as_fun(branch)(*inputs)

    branches = dict(enumerate(cond.params["branches"]))
    idle = next((case for case, branch in branches.items() if not branch.eqns), None)
    if idle is None:
        results = [
            operands[buffers[number] - 1] if number in buffers else zeros_like(var)
            for number, var in enumerate(cond.outvars)
        ]
    else:
        results = jaxpr_as_fun(branches.pop(idle))(*operands)
    for case, branch in branches.items():
        _, results = lax.while_loop(
            lambda state: state[0], functools.partial(run, branch), (which == case, results)
        )
    return results


def _varying(atom: Any) -> frozenset[str]:
    return atom.aval.mat.varying


def _is_plain_cond(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "cond" or eqn.effects or "branches_platforms" in eqn.params:
        return False
    return all(map(has_static_shape, (*eqn.invars, *eqn.outvars)))
