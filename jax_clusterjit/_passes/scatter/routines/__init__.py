"""Operations for which XLA's CPU back end has a slow, general routine, and what replaces each."""

from collections.abc import Callable, Mapping

from jax.extend.core import JaxprEqn

from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._passes.scatter.judge import Judge
from jax_clusterjit._passes.scatter.update import has_static_shape, size_of

Table = Mapping[str, Callable[[JaxprEqn, Context, Judge], Replacement | None]]

# These become shifted slices, which the rules for stencils then take.
AS_STENCILS: Table = {}
# These are left as they are in a loop that has become one kernel.
OUTSIDE_KERNELS: Table = {}
SUBJECTS = frozenset({*AS_STENCILS, *OUTSIDE_KERNELS})

_MIN_ELEMENTS = 64


def is_subject(eqn: JaxprEqn) -> bool:
    """Whether ``eqn`` is reason enough to run the passes."""
    atoms = (*eqn.invars, *eqn.outvars)
    if eqn.primitive.name not in SUBJECTS or not all(map(has_static_shape, atoms)):
        return False
    return max(map(size_of, atoms)) >= _MIN_ELEMENTS


def replace(table: Table, eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    rule = table.get(eqn.primitive.name)
    return rule(eqn, context, judge) if rule and is_subject(eqn) and not eqn.ctx.xla_metadata else None
