"""XLA's search for the place of an extreme is not vectorised, and neither is what it fuses into that."""

from jax.extend.core import JaxprEqn

from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._passes.scatter import cost
from jax_clusterjit._passes.scatter.fence import fence
from jax_clusterjit._passes.scatter.judge import Judge


def hold_scores(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    """Costly scores are computed first, as those are of which ``random.categorical`` takes the largest."""
    if not judge.accepts_routine("hold_scores", eqn, cost.libraries.held_scores(eqn, context), context):
        return None
    return Replacement(lambda scores: eqn.primitive.bind(fence(scores), **eqn.params), eqn.invars)
