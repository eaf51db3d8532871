"""JAX's own cases: a seeded sample, or all of them with SCATTER_HARNESSES=all."""

import functools
import os
import random

import jax
import numpy as np
import pytest

import jax_clusterjit as cj
from jax_clusterjit import _compat
from tests.interpreter.harnesses import HARNESSES, arguments, assert_close, leaves
from tests.scatter.support import has_scatter


def cases(of_scatters):
    chosen = [h for h in HARNESSES if h.group_name.startswith("scatter") == of_scatters]
    chosen = chosen if os.environ.get("SCATTER_HARNESSES") == "all" else random.Random(0).sample(chosen, 20)
    return pytest.mark.parametrize("harness", chosen, ids=lambda harness: harness.fullname)


@pytest.mark.usefixtures("every_legal_rewrite")
@cases(of_scatters=True)
def test_agrees_with_jax_jit(harness):
    args = harness.dyn_args_maker(np.random.RandomState(0))

    @functools.cache
    def result(program):
        return np.asarray(lowered[program].compile()(*args))

    lowered = {}
    for mode in ("off", "auto", "simple", "all"):
        staged = (jax.jit if mode == "off" else cj.jit(scatter=mode))(harness.dyn_fun).lower(*args)
        lowered.setdefault(program := staged.as_text(), staged)
        np.testing.assert_array_equal(result(program), result(next(iter(lowered))))
    assert not has_scatter(staged)


@pytest.mark.skipif(not _compat.SPLITS_SMALL_LOOPS, reason="XLA compiles small loops whole")
@pytest.mark.usefixtures("every_legal_rewrite")
@cases(of_scatters=False)
def test_any_primitive_in_a_loop_that_may_become_one_kernel(harness):
    def loop(steps):
        return jax.lax.map(lambda args: harness.dyn_fun(*args), steps, batch_size=None)

    steps = jax.tree.map(lambda x: jax.numpy.stack([x, x]), list(arguments(harness)))
    lowered = cj.jit(loop).lower(steps) if steps else None
    if lowered and "xla_cpu_small_call" in lowered.as_text():
        for got, want in zip(*map(leaves, (lowered.compile()(steps), jax.jit(loop)(steps))), strict=True):
            assert_close(got, want)
