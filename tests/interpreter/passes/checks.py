import jax

from jax_clusterjit._ir import rewrite, verify
from jax_clusterjit._ir.bodies import bodies
from jax_clusterjit._passes.dead_code import eliminate_dead_code
from jax_clusterjit._passes.inliner import inline_call
from tests.interpreter.oracle import as_written, assert_same


def apply(run_pass, fun, *args):
    """The program after a pass, which must keep its type and the very bits of its results."""
    before = rewrite(jax.make_jaxpr(fun)(*args), inline_call)
    after = rewrite(run_pass(before), lambda eqn, context: None, finish=eliminate_dead_code)
    verify(before, after, run_pass.__name__)
    assert_same(as_written(after, *args), as_written(before, *args))
    return after


def names(jaxpr):
    """The primitives at any depth, in order."""
    inner = lambda eqn: [name for body in bodies(eqn) for name in names(body.jaxpr)]  # noqa: E731
    return [name for eqn in jaxpr.eqns for name in (eqn.primitive.name, *inner(eqn))]
