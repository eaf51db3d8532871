"""Decides whether a legal rewrite is worthwhile on the target, and keeps the reasons."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jax_clusterjit._compat import Atom, Sharding
from jax_clusterjit._ir import Context, Replacement, source_line
from jax_clusterjit._ir.bodies import CALLS, LOOPS
from jax_clusterjit._ir.context import is_plain_array
from jax_clusterjit._ir.driver import is_explicitly_sharded
from jax_clusterjit._numpy import nbytes
from jax_clusterjit._passes.scatter import collectives, cost, dataflow
from jax_clusterjit._passes.scatter.log import Log, Rewrite, Skipped
from jax_clusterjit._passes.scatter.update import UPDATES, Update, size_of
from jax_clusterjit._passes.target import Target

Plan = dict[Atom, Replacement]
"""Replacements for the equations of one jaxpr, by their first output."""


class _Verdict(NamedTuple):
    eqn: JaxprEqn
    # Why it was left alone, unless it was rewritten.
    objection: str | None


class Judge:
    """One for each run of the pipeline."""

    def __init__(self, program: ClosedJaxpr, target: Target, log: Log) -> None:
        self._least_bytes = sum(map(nbytes, filter(is_plain_array, (*program.in_avals, *program.out_avals))))
        self.on_cpu = target.is_cpu
        # For the rules that every platform has.
        self.model = cost.updates if self.on_cpu else cost.gpu
        self._is_tiny = self.on_cpu and cost.is_tiny(program)
        self._target = target
        self._log = log
        self.splits_one_way = functools.cache(functools.partial(collectives.splits_one_way, program, target))
        # An equation keeps its source information from pass to pass, and hands it on to those that
        # replace it. The key is its identity, since the turns of a Python loop have equal ones.
        self._verdicts: dict[int, _Verdict] = {}

    def updates(self, context: Context) -> list[Update]:
        """The updates of one jaxpr that the cost model can price."""
        return context.remember(self.updates, lambda: list(self._priced_updates(context)))

    def _priced_updates(self, context: Context) -> Iterator[Update]:
        for eqn in context.jaxpr.eqns:
            update = Update.of(eqn)
            if not (update and is_plain_array(update.operand.aval) and size_of(update.values)):
                continue
            if context.depends_on_inputs(update.result) or context.depends_on_inputs(
                dataflow.last_updated(update.result, context)
            ):
                yield update
            else:
                self.decline(eqn, "it is a constant, which XLA may fold")

    def needs_copy(self, update: Update, context: Context) -> bool:
        """Whether a whole pass must fill a buffer before ``update`` can write into it."""
        return not self.may_overwrite(update.operand, update.eqn, context)

    def may_overwrite(self, array: Atom, writer: JaxprEqn, context: Context) -> bool:
        """Whether ``array`` is in a buffer that nothing needs after ``writer``."""
        if isinstance(array, Literal) or context.is_output(array):
            return False
        if any(
            eqn.primitive.name not in dataflow.READS and context.position(eqn) > context.position(writer)
            for eqn in context.consumers(array)
        ):
            return False
        if producer := context.producer(array):
            return producer.primitive.name not in dataflow.FUSIBLE - {"reshape", "squeeze"}
        number = context.input_number(array)
        if number is None or context.caller is None:
            return number is not None and number not in self._target.read_only
        return context.caller.primitive.name not in LOOPS or dataflow.carry_number(array, context) is not None

    def is_read_only(self, atom: Atom, context: Context) -> bool:
        """Whether ``atom`` is an argument of the program that was not donated."""
        return context.caller is None and context.input_number(atom) in self._target.read_only

    def is_donated(self, atom: Atom, context: Context) -> bool:
        """Whether ``atom`` is an argument that is known to be."""
        is_argument = context.caller is None and context.input_number(atom) is not None
        return is_argument and not (self._target.nested or self.is_read_only(atom, context))

    def should_hold(self, result: Atom, context: Context) -> bool:
        """Whether a fusible replacement must leave ``result`` in memory, as the update did."""
        return self.on_cpu and dataflow.fuses_badly(result, context, self.outputs_may_fuse(context))

    def outputs_may_fuse(self, context: Context) -> bool:
        """Whether XLA inlines this jaxpr into a caller that the rules do not see."""
        return context.caller.primitive.name in CALLS if context.caller else self._target.nested

    def sharding(self, atom: Atom, context: Context) -> Sharding | None:
        """That of the inputs whose elements ``atom`` keeps in their places, if they all have one."""
        inputs = dataflow.inputs_behind(atom, context)
        shardings = {None if number is None else self._target.shardings.get(number) for number in inputs}
        return shardings.pop() if len(shardings) == 1 else None

    def accepts(
        self,
        rule: str,
        updates: Sequence[Update],
        estimate: cost.Estimate,
        context: Context,
        *,
        keeps_shardings: bool = False,
    ) -> bool:
        """Whether to apply ``rule`` to ``updates``. Either way the answer is logged."""
        if not self.on_cpu:
            estimate = estimate._replace(after=estimate.after + cost.gpu_loops.lost_graph(context))
        objection = self._objection(updates[0].operands, estimate, context, keeps_shardings)
        for update in updates:
            if objection:
                self.decline(update.eqn, objection.format(rule=rule))
            else:
                self.record(rule, update.eqn)
        return not objection

    def accepts_routine(self, rule: str, eqn: JaxprEqn, estimate: cost.Estimate, context: Context) -> bool:
        """Whether to apply ``rule`` to an equation that is no update. Only a yes is logged."""
        if is_accepted := self.would_accept((*eqn.invars, *eqn.outvars), estimate, context):
            self.record(rule, eqn)
        return is_accepted

    def would_accept(
        self,
        operands: Sequence[Atom],
        estimate: cost.Estimate,
        context: Context,
        *,
        keeps_shardings: bool = False,
    ) -> bool:
        return not self._objection(operands, estimate, context, keeps_shardings)

    def record(self, rule: str, eqn: JaxprEqn) -> None:
        self.mark(eqn)
        self._log.rewrites.append(Rewrite(rule, source_line(eqn)))

    def mark(self, eqn: JaxprEqn) -> None:
        """Notes that ``eqn`` is replaced."""
        self._verdicts[id(eqn.source_info)] = _Verdict(eqn, None)

    def has_rewritten(self, eqn: JaxprEqn) -> bool:
        """Whether ``eqn`` is part of a replacement."""
        verdict = self._verdicts.get(id(eqn.source_info))
        return verdict is not None and verdict.objection is None

    def decline(self, eqn: JaxprEqn, reason: str) -> None:
        self._verdicts.setdefault(id(eqn.source_info), _Verdict(eqn, reason))

    def report_leftover(self, eqn: JaxprEqn, context: Context) -> None:
        """A rule that changes nothing, and logs each update that no other rule changed."""
        if eqn.primitive.name in UPDATES:
            where = "" if self.on_cpu else f" on {' and '.join(self._target.platforms)}"
            self.decline(eqn, f"no rule applies to it{where}" if Update.of(eqn) else "its shape is symbolic")
            if reason := self._verdicts[id(eqn.source_info)].objection:
                self._log.skipped.append(Skipped(eqn.primitive.name, source_line(eqn), reason))

    def _objection(
        self,
        operands: Sequence[Atom],
        estimate: cost.Estimate,
        context: Context,
        keeps_shardings: bool,
    ) -> str | None:
        if (self.is_partitioned(context) and not keeps_shardings) or any(
            is_explicitly_sharded(atom.aval) for atom in operands
        ):
            return "it may be split over devices, where a rewrite could add a collective"
        if estimate.before < cost.MARGIN * estimate.after:
            return f"{{rule}} would run at about {estimate.before / estimate.after:.2g} times its speed"
        if estimate.extra_bytes > cost.MEMORY_SLACK * self._least_bytes:
            return "{rule} would raise peak memory"
        if self._is_tiny and estimate.saving * cost.trips(context) < cost.HANDOFF:
            return "the program is too small for {rule} to matter"
        return None

    def is_partitioned(self, context: Context) -> bool:
        for eqn in dataflow.enclosing(context):
            if eqn.primitive.name == "shard_map":
                mesh = eqn.params["mesh"]
                manual = {*eqn.params["newly_manual_axes"], *mesh.manual_axes}
                return any(size > 1 for name, size in mesh.shape.items() if name not in manual)
        return self._target.partitioned
