"""Scatters whose values are computed a few rows at a time, or by the rows that take them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_clusterjit as cj
from jax_clusterjit._passes.scatter import cost
from tests.scatter.support import assert_same, awkward, ramp, rules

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


@pytest.fixture
def always_pull(monkeypatch):
    monkeypatch.setattr(cost.updates, "pulling", lambda *_: cost.Estimate(1e9, 1))


@pytest.mark.parametrize(("method", "mode"), [("add", "drop"), ("max", "clip")])
@pytest.mark.parametrize("case", ["gathered", "weighted", "used twice", "through a layer", "filled"])
def test_messages_on_a_fixed_graph(case, method, mode, always_pull):
    rng = np.random.default_rng(len(case))
    senders, receivers = rng.integers(-1, 8, (2, 23))
    constant_weights = awkward(rng, 23)

    def deliver(x, weights):
        messages = MESSAGES[case](x, senders, weights if method == "add" else constant_weights)
        return getattr(x.at[receivers], method)(messages, mode=mode)

    assert "pull_values" in rules(deliver, rng.integers(1, 9, (6, 3)).astype(np.float32), awkward(rng, 23))


def spread(x, first=0):
    edges = jnp.arange(2 * len(x))
    return x.at[(edges // 2).clip(first)].add(x[edges * 7 % len(x)])


def test_a_donated_carry_is_read_before_it_is_written():
    def steps(x):
        return lax.fori_loop(0, 3, lambda _, x: spread(spread(x)), x)

    assert "pull_values" in rules(steps, ramp(2000, 16))
    assert_same(cj.jit(steps, donate_argnums=0)(jnp.asarray(ramp(2000, 16))), jax.jit(steps)(ramp(2000, 16)))


def test_a_fixed_graph_under_shard_map():
    mesh = Mesh(jax.devices()[:2], ["i"])
    assert "pull_values" in rules(
        jax.shard_map(spread, mesh=mesh, in_specs=P("i"), out_specs=P("i")), ramp(4000, 16)
    )


def test_a_sum_of_negative_zeros_is_zero():
    rows, columns = np.arange(20_000) // 4, np.arange(20_000) * 7 % 5000
    assert "pull_values" in rules(
        lambda x: jax.ops.segment_sum(x[columns], rows, 5000), -np.zeros(5000, np.float32)
    )


def test_one_crowded_row_keeps_the_scatter():
    assert "pull_values" not in rules(lambda x: spread(x, first=100), ramp(2000, 16))
