"""Which rules each mode runs, in which order."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_clusterjit import _compat
from jax_clusterjit._ir import Context, Replacement, Rule, contains
from jax_clusterjit._ir.bodies import LOOPS
from jax_clusterjit._ir.inspection import equations
from jax_clusterjit._options import ScatterMode
from jax_clusterjit._passes.scatter import (
    accumulation,
    branches,
    chains,
    dynamic,
    expansion,
    folding,
    halos,
    holding,
    in_place,
    kernels,
    marks,
    masking,
    narrow_floats,
    nesting,
    normal_form,
    ordering,
    pulling,
    routines,
    shared_pads,
    stacks,
    streaming,
    unrolling,
)
from jax_clusterjit._passes.scatter.judge import Judge, Plan
from jax_clusterjit._passes.scatter.lanes.rule import plan_blocks
from jax_clusterjit._passes.scatter.log import Log
from jax_clusterjit._passes.scatter.routines import pooling, short_axes
from jax_clusterjit._passes.scatter.stencils.rule import is_subject, plan_stencils
from jax_clusterjit._passes.scatter.stencils.terms import LAYERED
from jax_clusterjit._passes.scatter.update import UPDATES, Update, has_static_shape, size_of
from jax_clusterjit._passes.target import Target

# The primitives without which no rule applies.
SUBJECTS = UPDATES | LOOPS | LAYERED | routines.SUBJECTS | {"reduce_sum"}
# The gradient of max pooling, which is a scatter of its own kind.
POOLING = frozenset({"select_and_scatter_add"})


def subjects(target: Target) -> frozenset[str]:
    """Those for which a callee is inlined."""
    return SUBJECTS - {"reduce_sum"} if target.is_cpu else UPDATES | LOOPS


def has_subject(program: ClosedJaxpr, target: Target) -> bool:
    """A quick test of whether any rule might apply."""
    if contains(program, UPDATES | LOOPS if target.is_cuda or target.is_cpu else UPDATES):
        return True
    if not (target.is_cpu and contains(program, SUBJECTS)):
        return False
    return any(
        is_subject(eqn) or routines.is_subject(eqn) or short_axes.is_subject(eqn)
        for eqn in equations(program)
    )


class Pass(NamedTuple):
    name: str
    rule: Rule
    # What to do with each jaxpr afterwards, in place of removing its dead code.
    finish: Callable[[ClosedJaxpr], ClosedJaxpr] | None = None
    # The primitives for which it also enters bodies that have no `subjects`.
    seeks: frozenset[str] = frozenset()
    # Whether the rule might change an equation of a jaxpr.
    applies: Callable[[Context], bool] = lambda context: True


def passes(program: ClosedJaxpr, mode: ScatterMode, target: Target, log: Log) -> list[Pass]:
    judge = Judge(program, target, log)
    report = Pass("report", judge.report_leftover)
    if mode != "auto":
        return [Pass("expand", functools.partial(_expand, mode, judge)), report]

    def on_equations(rule: Callable[[JaxprEqn, Context, Judge], Replacement | None]) -> Pass:
        return Pass(rule.__name__, lambda eqn, context: rule(eqn, context, judge))

    def on_jaxprs(planner: Callable[[Context, Judge], Plan]) -> Pass:
        plan = functools.cache(lambda context: planner(context, judge))
        return Pass(
            planner.__name__,
            lambda eqn, context: plan(context).get(eqn.outvars[0]) if eqn.outvars else None,
            applies=lambda context: bool(plan(context)),
        )

    def on_updates(rule: Callable[[Update, Context, Judge], Replacement | None]) -> Pass:
        def planner(context: Context, judge: Judge) -> Plan:
            replacements = {update.result: rule(update, context, judge) for update in judge.updates(context)}
            return {result: replacement for result, replacement in replacements.items() if replacement}

        return on_jaxprs(planner)._replace(name=rule.__name__)

    def on_routines(table: routines.Table) -> tuple[Pass, ...]:
        step = Pass("replace_routines", lambda eqn, context: routines.replace(table, eqn, context, judge))
        return (step,) if contains(program, frozenset(table)) else ()

    def if_updates(*steps: Pass) -> tuple[Pass, ...]:
        return steps if contains(program, UPDATES) else ()

    normalize = Pass("normalize", normal_form.normalize)
    # These remove whole passes over an array, which pays on any back end.
    removing = [
        on_equations(masking.mask_update),
        on_equations(masking.expose_lane_selects),
        on_equations(masking.mask_update),
        on_equations(accumulation.sum_the_values),
        on_equations(accumulation.accumulate_in_place),
    ]
    fusing = [
        on_updates(halos.shift_and_select),
        on_jaxprs(chains.plan_chains),
        on_updates(dynamic.compare_with_iota),
    ]
    reordering = [
        Pass("postpone_updates", lambda eqn, context: None, ordering.postpone_updates),
        on_jaxprs(ordering.plan_reads_first),
    ]
    if target.is_cuda:
        return [
            normalize,
            on_equations(unrolling.unroll_while),
            *if_updates(*removing, *fusing, *reordering),
            report,
            on_equations(unrolling.unroll_loop),
        ]
    if not target.is_cpu:
        return [normalize, *if_updates(*removing), report]
    return [
        normalize,
        on_equations(marks.select_to_update)._replace(finish=stacks.drop_unread),
        *if_updates(
            on_equations(marks.read_back), on_equations(nesting.scan_in_place), on_jaxprs(nesting.plan_layers)
        ),
        *([] if target.exported else [on_jaxprs(plan_blocks)]),
        on_equations(normal_form.gather_to_slice),
        *if_updates(on_jaxprs(folding.plan_folds), on_equations(branches.choice_to_select), *removing),
        on_jaxprs(plan_stencils),
        *if_updates(
            on_updates(pulling.pull_values),
            *fusing,
            on_updates(dynamic.index_major),
            on_updates(streaming.stream_values),
            on_equations(narrow_floats.carry_bits),
            on_updates(narrow_floats.set_bits),
            Pass("cancel_bitcasts", narrow_floats.cancel_bitcasts),
            on_updates(holding.hold_values),
            on_updates(in_place.write_in_place),
            on_updates(holding.hold_result),
            on_equations(branches.branches_to_loops),
            *reordering,
            on_jaxprs(ordering.plan_reads_before_loops),
            on_updates(dynamic.scatter_to_slice),
            on_updates(dynamic.flatten_indices),
            on_equations(holding.hold_sine),
        ),
        on_equations(unrolling.double_buffer),
        on_jaxprs(shared_pads.plan_shared_pads),
        on_jaxprs(holding.plan_held_reads),
        report,
        *on_routines(routines.ANYWHERE),
        *([on_jaxprs(kernels.plan_kernels)] if _compat.SPLITS_SMALL_LOOPS and not target.exported else ()),
        *on_routines(routines.OUTSIDE_KERNELS),
        *if_updates(on_updates(dynamic.compare_bits)),
        on_equations(short_axes.fuse_short_axes)._replace(seeks=short_axes.SUBJECTS),
    ]


def _expand(mode: ScatterMode, judge: Judge, eqn: JaxprEqn, context: Context) -> Replacement | None:
    if (
        mode == "all"
        and eqn.primitive.name in POOLING
        and all(map(has_static_shape, eqn.invars))
        and size_of(eqn.invars[0])
    ):
        judge.record("select_the_winners", eqn)
        return pooling.without_scatter(eqn)
    if not (update := Update.of(eqn)):
        return None
    if not update.is_scatter:
        judge.decline(eqn, "it is no scatter")
    elif update.count > 1 and mode == "simple":
        judge.decline(eqn, f"it writes {update.count} windows, which takes a loop")
    else:
        judge.record("scatter_to_loop" if update.count > 1 else "scatter_to_dynamic_update_slice", eqn)
        return expansion.expand(update)
    return None
