"""`profile`: where the time of a function goes."""

import collections
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jax_clusterjit import _compat
from jax_clusterjit._cache import clear_cache
from jax_clusterjit._interpreter import Evaluator, pipeline
from jax_clusterjit._jit import Jitted
from jax_clusterjit._numpy import Kernel, bytes_of, flops_of
from jax_clusterjit._passes.layout_assignment import Step
from jax_clusterjit._reports import hlo, pictures
from jax_clusterjit._reports.attribution import Attribution
from jax_clusterjit._reports.layout import MAX_ROWS, Report, Table, quantity, short
from jax_clusterjit._reports.program import Program
from jax_clusterjit._reports.sites import Site, site_of
from jax_clusterjit._reports.subject import Subject
from jax_clusterjit._reports.trips import count_runs

# A quick function without effects is run several times, for about this long in all.
_SECONDS, _MAX_RUNS = 0.05, 10


class Row(NamedTuple):
    """The time of one run at one line. ``fused`` lists any other lines that share this time."""

    function: str
    source: str
    scope: str
    seconds: float
    flops: int
    bytes: int
    fused: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, repr=False)
class Profile(Report):
    """The result of `profile`."""

    name: str
    backend: str
    runs: int
    rows: list[Row]

    @property
    def seconds(self) -> float:
        return sum(row.seconds for row in self.rows)

    def by(self, field: str) -> dict[str, float]:
        """The seconds of each ``"function"``, ``"source"`` or ``"scope"``, the most first."""
        if field not in Site._fields:
            raise ValueError(f"A profile is grouped by one of {Site._fields}, not by {field!r}.")
        totals = collections.defaultdict[str, float](float)
        for row in self.rows:
            totals[getattr(row, field)] += row.seconds
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def _parts(self) -> Sequence[str | Table]:
        def timed(seconds: float) -> tuple[str, str]:
            return quantity(seconds, "s"), f"{seconds / (self.seconds or 1):.0%}"

        def grouped(field: str) -> Table:
            rows = [(*timed(seconds), name or "(none)") for name, seconds in self.by(field).items()]
            return Table(f"By {field}", ("time", "share", field), rows if len(rows) > 1 else [])

        lines = [
            (
                *timed(r.seconds),
                short(r.source),
                r.function,
                r.scope,
                quantity(r.flops),
                quantity(r.bytes, "B"),
                _others(r),
            )
            for r in self.rows
        ]
        header = ("time", "share", "line", "function", "scope", "flops", "bytes", "fused with")
        runs = "one run" if self.runs == 1 else f"the mean of {self.runs} runs"
        headline = f"{self.name}: {quantity(self.seconds, 's')} on {self.backend}, {runs}"
        return [headline, Table("By line", header, lines), grouped("function"), grouped("scope")]

    def _picture(self) -> str:
        rows = self.rows[:MAX_ROWS]
        labels = [f"{row.function}  {short(row.source)}" for row in rows]
        columns = (
            [row.seconds for row in rows],
            [row.scope for row in rows],
            [bool(row.fused) for row in rows],
        )
        return pictures.bars(labels, *columns) if rows else ""


def _others(row: Row) -> str:
    names = [short(source) for source in row.fused]
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def profile(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Runs ``fun`` on its own back end, and says how long each line, function and scope takes.

    >>> def layer(x):
    ...     with cj.scope("mix"):
    ...         return jnp.sort(x @ x)
    >>> cj.profile(layer, jnp.ones((200, 200))).rows[0].scope
    'mix'

    A function with effects runs once, and any other up to a dozen times. Where XLA has fused several
    lines, their time is one row, named after the costliest, whose ``fused`` lists the rest.
    """
    subject = Subject.of(fun, args, kwargs)
    program = subject.program().require_values("profile")
    if subject.function._options.interpreted:
        backend, (runs, rows) = "the interpreter", _on_interpreter(program)
    else:
        backend, (runs, rows) = "XLA", _on_xla(subject, program)
    return Profile(subject.name, backend, runs, _merged(rows))


def _warm_up(run: Callable[[], Any], program: Program) -> int:
    """How many runs to measure."""
    if program.has_effects:
        return 1
    run()
    start = time.perf_counter()
    run()
    return min(int(_SECONDS / (time.perf_counter() - start)) + 1, _MAX_RUNS)


def _merged(rows: Sequence[Row]) -> list[Row]:
    totals: dict[Any, Row] = {}
    for row in rows:
        if old := totals.get(key := (row[:3], row.fused)):
            row = row._replace(
                seconds=row.seconds + old.seconds, flops=row.flops + old.flops, bytes=row.bytes + old.bytes
            )
        totals[key] = row
    return sorted(totals.values(), key=lambda row: -row.seconds)


class _Clock(Evaluator):
    def __init__(self) -> None:
        super().__init__()
        # For each equation, its seconds and its runs.
        self.records: list[tuple[JaxprEqn, list[Any]]] = []

    def operation(self, step: Step) -> Kernel:
        kernel, record, now = super().operation(step), [0.0, 0], time.perf_counter
        self.records.append((step.eqn, record))

        def timed(*operands: Any) -> Any:
            start = now()
            result = kernel(*operands)
            record[0] += now() - start
            record[1] += 1
            return result

        return timed


def _on_interpreter(program: Program) -> tuple[int, list[Row]]:
    clock = _Clock()
    # These two passes would join the work of different lines.
    optimized = program._replace(jaxpr=pipeline.optimize(program.jaxpr, without=["fusion", "unification"]))
    function = optimized.watched(clock, reuse=True)
    runs = _warm_up(lambda: function(*program.values), program)
    for _, record in clock.records:
        record[:] = 0.0, 0
    for _ in range(runs):
        function(*program.values)
    return runs, [
        Row(*site_of(eqn), seconds / runs, flops_of(eqn) * count // runs, bytes_of(eqn) * count // runs)
        for eqn, (seconds, count) in clock.records
        if count
    ]


def _on_xla(subject: Subject, program: Program) -> tuple[int, list[Row]]:
    # An executable from the cache could carry the lines of another function with the same program.
    options = subject.function._options
    # The kernels of a CUDA graph have no names of their own.
    ungrouped = {**(options.jit.get("compiler_options") or {}), "xla_gpu_enable_command_buffer": ""}
    options = dataclasses.replace(
        options, session_id=f"profile {id(subject)}", jit={**options.jit, "compiler_options": ungrouped}
    )
    private = subject._replace(function=Jitted(subject.function._fun, options))
    try:
        with _compat.keyed_by_metadata(True):  # So could one from JAX's persistent cache.
            runs = _warm_up(private.run, program)
            measured = list(hlo.measure(private.run, runs))
    finally:
        clear_cache(options.session_id)
    attribution = Attribution(count_runs(program.jaxpr, program.values).counts)
    return runs, [
        Row(*sites[0], seconds, flops, moved, tuple(sorted({s.source for s in sites} - {sites[0].source})))
        for sites, seconds, flops, moved in attribution.share(measured)
    ]
