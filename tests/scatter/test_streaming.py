"""Scatters whose values are computed a few rows at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_clusterjit as cj
from jax_clusterjit._passes.scatter import cost
from tests.scatter.support import awkward, rules

MESSAGES = {
    "gathered": lambda x, senders, w: x[senders],
    "weighted": lambda x, senders, w: x[senders] * w[:, None] + x[0],
    "used twice": lambda x, senders, w: jnp.where(x[senders] > 0, x[senders] ** 2, w[:, None]),
    "through a layer": lambda x, senders, w: jnp.hstack([x[senders], w[:, None]]) @ jnp.ones((4, 3)),
    "filled": lambda x, senders, w: x.at[senders].get(mode="fill", fill_value=7),
    "across rows": lambda x, senders, w: x[senders] + jnp.cumsum(w)[:, None] + jnp.flip(x[senders]),
    "from all rows": lambda x, senders, w: (lambda m: m + m[senders])(x[senders] * 2),
    "transposing": lambda x, senders, w: -lax.broadcast_in_dim(x[senders].T, (len(w), 3), (1, 0)),
}


@pytest.mark.parametrize("method", ["add", "set", "max"])
@pytest.mark.parametrize("case", MESSAGES)
def test_any_messages(case, method, monkeypatch):
    monkeypatch.setattr(cost.updates, "streamed_rows", lambda _: 5)
    monkeypatch.setattr(cost.updates, "streaming", lambda *_: cost.Estimate(1e9, 1))

    def deliver(x, senders, receivers, weights):
        return getattr(x.at[receivers], method)(MESSAGES[case](x, senders, weights))

    rng = np.random.default_rng(len(case))
    x, (senders, receivers) = rng.integers(1, 9, (6, 3)).astype(np.float32), rng.integers(-1, 8, (2, 23))
    assert "stream_values" in rules(deliver, x, senders, receivers, awkward(rng, 23))


def fired(edges, finish=lambda sums, messages: sums):
    def convolve(x, senders, receivers):
        return finish(jax.ops.segment_sum(messages := x[senders], receivers, len(x)), messages)

    ids = np.zeros(edges, np.int32)
    return {
        rewrite.rule for rewrite in cj.explain(convolve, np.ones((100, 64), np.float32), ids, ids).rewrites
    }


def test_only_huge_values_that_nothing_else_needs_are_streamed():
    assert fired(200_000) == {"stream_values"}
    assert not fired(20_000)
    assert not fired(200_000, lambda sums, messages: (sums, messages))
