"""`explain`: what `jit` does with a function."""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
from jax.extend.core import ClosedJaxpr

from jax_clusterjit import _compat
from jax_clusterjit._clustering import Cluster
from jax_clusterjit._clustering.deferral.tape import primitive_names
from jax_clusterjit._compat import Call, default_device, named_sharding, platform_of
from jax_clusterjit._ir import source_line
from jax_clusterjit._passes import pipeline, scatter
from jax_clusterjit._passes.target import Target
from jax_clusterjit._reports import pictures
from jax_clusterjit._reports.cost import Cost
from jax_clusterjit._reports.layout import Report, Table, plural, quantity, short
from jax_clusterjit._reports.subject import Subject
from jax_clusterjit._reports.trips import count_runs
from jax_clusterjit._scope import user_scope


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(Report):
    """The result of `explain`."""

    name: str
    rewrites: list[scatter.Rewrite]
    skipped: list[scatter.Skipped]
    clusters: list[Cluster]
    shape_fallbacks: list[Any]
    cost: Cost
    _jaxprs: list[ClosedJaxpr]

    def _picture(self) -> str:
        return pictures.graph(self.clusters, self._jaxprs) if self.clusters else ""

    def _parts(self) -> Sequence[str | Table]:
        cost = self.cost
        headline = (
            f"{self.name}: {plural(len(self.clusters), 'cluster')}, {plural(len(self.rewrites), 'rewrite')}, "
            f"{quantity(cost.flops, 'flop')}, {quantity(cost.bytes, 'B')} read and written"
        )
        rewrites = collections.Counter(self.rewrites).items()
        clusters = [
            (
                number,
                c.scope,
                len(c.primitives),
                c.runs,
                "yes" if c.compiled else "no",
                short(c.source),
                c.reason,
            )
            for number, c in enumerate(self.clusters)
        ]
        costs = [
            (short(row.source), row.function, row.scope, quantity(row.flops), quantity(row.bytes, "B"))
            for row in cost.rows
        ]
        return [
            headline,
            Table("Rewrites", ("line", "rule", "times"), [(short(r.source), r.rule, n) for r, n in rewrites]),
            _reasons("Updates left as written", self.skipped),
            _reasons("Operations that need exact shapes", self.shape_fallbacks),
            Table(
                "Clusters", ("#", "scope", "operations", "runs", "compiled", "ends at", "because"), clusters
            ),
            Table("Cost", ("line", "function", "scope", "flops", "bytes"), costs),
            *(
                f"The count at {short(source)} depends on what is not known here."
                for source in cost.uncounted
            ),
        ]


def _reasons(title: str, entries: Sequence[Any]) -> Table:
    rows = dict.fromkeys((short(entry.source), entry.primitive, entry.reason) for entry in entries)
    return Table(title, ("line", "primitive", "reason"), list(rows))


def explain(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Says which updates of ``fun`` are rewritten, how it is clustered, and what it costs.

    >>> report = cj.explain(lambda x: x @ x, jnp.ones((4, 4)))
    >>> report.clusters[0].primitives, report.cost.flops
    (['dot_general'], 128)

    A must-compile function is not run, and takes ``jax.ShapeDtypeStruct``s too. A best-effort one runs once.
    """
    subject = Subject.of(fun, args, kwargs)
    function, log = subject.function, scatter.Log()
    options = function._options
    if function._best_effort:
        observed = function._best_effort.observe(subject.args, subject.kwargs)
        pieces = [(cluster, jaxpr, _undonated(jaxpr)) for cluster, jaxpr in observed]
        runs = [count_runs(jaxpr, [None] * len(jaxpr.in_avals), c.runs) for c, jaxpr in observed]
        fallbacks = []
    else:
        call, program = function._compiler.specialize(subject.args, subject.kwargs), subject.program()
        pieces = [(_whole(call.jaxpr), call.jaxpr, _target(call))]
        runs = [count_runs(program.jaxpr, program.values)]
        fallbacks = function._compiler.shape_fallbacks(subject.args, subject.kwargs)
    for cluster, jaxpr, target in pieces:
        if cluster.compiled and not options.interpreted:
            pipeline.optimize(_compat.expand_high_primitives(jaxpr), options.scatter, target, log)
    cost = Cost.of(
        (count for run in runs for count in run.counts), (line for run in runs for line in run.uncounted)
    )
    clusters, jaxprs = [piece[0] for piece in pieces], [piece[1] for piece in pieces]
    return Explanation(subject.name, log.rewrites, log.skipped, clusters, fallbacks, cost, jaxprs)


def _whole(jaxpr: ClosedJaxpr) -> Cluster:
    """A must-compile function is one cluster, which has a scope if all its operations are in the same."""
    scopes = {user_scope(eqn) for eqn in jaxpr.eqns}
    source = source_line(jaxpr.eqns[-1]) if jaxpr.eqns else "unknown:0"
    scope = scopes.pop() if len(scopes) == 1 else None
    return Cluster(scope, primitive_names(jaxpr), True, "the end of the function", source)


def _undonated(jaxpr: ClosedJaxpr) -> Target:
    return Target((platform_of(default_device()),), read_only=frozenset(range(len(jaxpr.in_avals))))


def _target(call: Call) -> Target:
    """Where the call would run, as its lowering would find."""
    donated = call.traced.params["donated_invars"]
    read_only = frozenset(number for number, is_donated in enumerate(donated) if not is_donated)
    partitioned = any(sharding.num_devices > 1 for sharding in call.shardings) or call.mesh.size > 1
    params, jaxpr = call.traced.params, call.jaxpr
    declared = [*map(_sharding_of, call.operands, params["in_shardings"]), *params["out_shardings"]]
    shapes = [getattr(aval, "shape", ()) for aval in (*jaxpr.in_avals, *jaxpr.out_avals)]
    shardings = list(map(named_sharding, declared, map(len, shapes)))
    boundary = [(math.prod(shape), one) for shape, one in zip(shapes, shardings, strict=True) if one]
    inputs = dict(enumerate(shardings[: len(donated)]))
    return Target((call.platform,), partitioned, read_only, shardings=inputs, boundary=boundary)


def _sharding_of(operand: Any, declared: Any) -> Any:
    if isinstance(declared, jax.NamedSharding) or isinstance(operand, jax.core.Tracer):
        return declared
    return getattr(operand, "sharding", None)
