"""Combinations of all features against plain JAX: a seeded sample, or every one with MATRIX=all."""

import itertools
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_clusterjit as cj
from tests.seeds import seeds

CHOICES = {
    "must_compile": [True, False],
    "scatter": ["auto", "simple", "all", "off"],
    "guaranteed_const_argnums": [(), (0, 1)],
    "dynamic_shapes": [None, (None, None, "n, _")],
    "backend": [None, "interpreter"],
    "scope": [None, "outer"],
    "transfers": [False, True],
}
COMBINATIONS = [dict(zip(CHOICES, values, strict=True)) for values in itertools.product(*CHOICES.values())]
if os.environ.get("MATRIX") != "all":
    COMBINATIONS = random.Random(seeds(1)[0]).sample(COMBINATIONS, 10)


def model(send, receive):
    def function(weights, rows, x):
        with cj.scope("inner"):
            y = x @ jnp.tanh(weights @ weights)
        y = y.at[rows].add(y.mean(0)).at[1:].set(y[:-1] + y[-1])
        send(y.sum(0))
        with cj.scope("eager", compile=False):
            y = y * receive()
        return jax.lax.fori_loop(0, 2, lambda i, y: send(y[i]) or y.at[i].multiply(2.0), y)

    return function


@pytest.mark.parametrize("options", COMBINATIONS, ids=lambda options: " ".join(map(str, options.values())))
def test_results_and_records_are_those_of_plain_jax(options, always_hoist):
    options, due = dict(options), []
    oracle = jax.jit(model(lambda value: jax.debug.callback(due.append, value, ordered=True), lambda: 3.0))
    if transfers := options.pop("transfers"):
        function = model(lambda value: cj.send_to_host("y", value), lambda: cj.recv_from_host("gain", 0.0))
    else:
        function = model(lambda value: None, lambda: 3.0)
    jitted, rng = cj.jit(function, **options), np.random.default_rng(0)
    weights, rows = rng.normal(size=(3, 3)).astype("f"), np.array([0, 3, -1, 6])
    with cj.Host() as host:
        host.feed("gain", itertools.repeat(3.0))
        for length in (5, 5, 5, 7):
            x = rng.normal(size=(length, 3)).astype("f")
            np.testing.assert_allclose(jitted(weights, rows, x), oracle(weights, rows, x), atol=1e-4)
            weights[0, 0] += length == 5
    jax.effects_barrier()
    np.testing.assert_allclose(host.drain("y"), due if transfers else [], atol=1e-4)
