"""Convolutions and pooling as shifted slices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_clusterjit as cj
from jax_clusterjit._passes.scatter import cost, routines
from tests.scatter.generate import pick
from tests.scatter.support import assert_same, awkward, ramp, rules
from tests.seeds import seeds


@pytest.fixture
def any_size(monkeypatch, every_legal_rewrite):
    monkeypatch.setattr(routines, "_MIN_ELEMENTS", 1)
    monkeypatch.setattr(cost.windows, "_BYTES_AT_ONCE", 512)


def some(rng, values, count):
    return tuple(pick(rng, values) for _ in range(count))


def convolution(rng):
    rank, groups, batch = pick(rng, [1, 2, 2, 3]), pick(rng, [1, 1, 2, 8]), pick(rng, [1, 2])
    inputs, outputs = some(rng, [1, 1, 2, 3], 2)
    splits_batch, dtype = rng.random() < 0.25, pick(rng, [np.float32, np.float32, np.int32])
    x = (batch * groups, inputs) if splits_batch else (batch, groups * inputs)
    shapes = (*x, *some(rng, [7, 8, 9], rank)), (groups * outputs, inputs, *some(rng, [1, 2, 3, 4], rank))
    axes = lax.ConvDimensionNumbers(*(tuple(map(int, rng.permutation(rank + 2))) for _ in range(3)))
    options = {
        "window_strides": some(rng, [1, 1, 2], rank),
        "padding": [(pick(rng, [-1, 0, 1]), pick(rng, [1, 2])) for _ in range(rank)],
        "lhs_dilation": some(rng, [1, 1, 2], rank),
        "rhs_dilation": some(rng, [1, 1, 2], rank),
        "batch_group_count" if splits_batch else "feature_group_count": groups,
    }
    x, w = (rng.integers(-3, 4, shape).astype(dtype) for shape in shapes)
    args = x.transpose(np.argsort(axes.lhs_spec)), w.transpose(np.argsort(axes.rhs_spec))
    return lambda x, w: lax.conv_general_dilated(x, w, dimension_numbers=axes, **options), args


def with_gradients(function):
    def both(*args):
        result, backward = jax.vjp(function, *args)
        return result, backward(ramp(*result.shape) % 5 - 2)

    return both


@pytest.mark.parametrize("seed", seeds(6))
def test_a_convolution_and_its_gradients(seed, any_size):
    function, args = convolution(np.random.default_rng(seed))
    function = with_gradients(function) if args[0].dtype == np.float32 else function
    assert "convolution_to_shifts" in {rewrite.rule for rewrite in cj.explain(function, *args).rewrites}
    assert_same(cj.jit(function)(*args), jax.jit(function)(*args))


def test_a_zero_weight_still_spreads_a_nan(any_size):
    image, cross = awkward(np.random.default_rng(0), (12, 12)), np.float32([[0, 1, 0], [1, -4, 1], [0, 1, 0]])

    def laplacian(u):
        return jax.scipy.signal.convolve2d(u, cross, "same")

    assert_same(cj.jit(laplacian)(image), jax.jit(laplacian)(image))


@pytest.mark.parametrize("seed", seeds(6))
def test_pooling_keeps_nans_and_signed_zeros(seed, any_size):
    rng = np.random.default_rng(seed)
    rank = pick(rng, [1, 2, 3])
    neutral, combine = pick(rng, [(0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min)])
    window = (*some(rng, [1, 2, 3], rank - 1), pick(rng, [4, 5])), some(rng, [1, 2, 3], rank)
    options = [some(rng, [0, 1, 2], 2) for _ in range(rank)], *(some(rng, [1, 1, 2], rank) for _ in range(2))
    array = awkward(rng, some(rng, [12, 13, 16], rank))
    assert "window_to_shifts" in rules(
        lambda x: lax.reduce_window(x, neutral, combine, *window, *options), array
    )


@pytest.mark.parametrize("seed", seeds(6))
def test_the_gradient_of_an_extreme_goes_to_the_same_winner(seed, any_size):
    rng = np.random.default_rng(seed)
    rank, (neutral, combine) = pick(rng, [1, 2, 3]), pick(rng, [(-np.inf, lax.max), (np.inf, lax.min)])
    window = some(rng, [1, 2, 3, 5], rank), some(rng, [1, 2, 3], rank), pick(rng, ["SAME", "VALID"])
    array = awkward(rng, some(rng, [5, 6, 9], rank))

    def pool(x):
        return lax.reduce_window(x, neutral, combine, *window)

    values = awkward(rng, jax.eval_shape(pool, array).shape)
    assert "select_the_winners" in rules(lambda x, g: jax.vjp(pool, x)[1](g), array, values)


def test_an_infinite_weight_skips_the_holes_of_a_dilated_input(any_size):
    weights = np.float32([[np.inf, 1, 2], [3, 4, 5], [6, 7, 8]]).reshape(3, 3, 1, 1)
    upsample = functools.partial(lax.conv_transpose, strides=(2, 2), padding="SAME")
    assert "convolution_to_shifts" in rules(upsample, ramp(2, 64, 64, 1) + 1, weights)


@pytest.mark.parametrize(("channels", "rule"), [(4, "convolution_to_shifts"), (32, "channels_last")])
def test_an_infinite_weight_skips_the_padding_within_a_loop(channels, rule):
    x, w = ramp(2, 1, channels, 32, 32) % 5 + 1, ramp(channels, channels, 3, 3) % 3
    w[0, 0, 0, 0] = np.inf
    assert rules(lambda x, w: lax.map(lambda x: lax.conv(x, w, (1, 1), "SAME"), x), x, w) == {rule}


@pytest.mark.parametrize(("edge", "taps", "dilation"), [(16, 3, 18), (2, 3, 1), (1, 5, 1)])
def test_a_kernel_that_lies_mostly_in_the_padding_is_left_alone(edge, taps, dilation):
    def convolve(x, w):
        return lax.map(lambda x: lax.conv_general_dilated(x, w, (1, 1), "SAME", None, (dilation,) * 2), x)

    assert not rules(convolve, ramp(2, 1, 32, edge, edge) % 5, ramp(32, 32, taps, taps) % 3)


def test_a_sum_of_negative_zeros_is_zero():
    convolve = functools.partial(jnp.convolve, mode="valid")
    assert "convolution_to_shifts" in rules(convolve, np.zeros(20_001, np.float32), -np.ones(3, np.float32))


def test_a_large_batch_is_padded_a_few_examples_at_a_time():
    args = ramp(64, 1, 256, 256), ramp(1, 1, 5, 5)
    convolve = functools.partial(lax.conv, window_strides=(1, 1), padding="SAME")
    assert "convolution_to_shifts" in rules(convolve, *args)
    assert cj.jit(convolve).lower(*args).compile().memory_analysis().temp_size_in_bytes < args[0].nbytes / 2


def test_the_gradient_of_one_long_window_is_left_alone():
    peak = jax.grad(lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 500, 1), (1, 1, 1), "VALID").sum())
    assert not rules(peak, ramp(8, 500, 32))


@pytest.mark.parametrize("seed", seeds(3))
def test_any_layout_within_a_loop(seed, any_size, monkeypatch):
    monkeypatch.setattr(cost.windows, "as_shifts", lambda *_: cost.Estimate(-1, 1))
    monkeypatch.setattr(cost.windows, "channels_last", lambda *_: cost.Estimate(1e9, 1))
    function, args = convolution(np.random.default_rng(seed))
    assert "channels_last" in rules(
        lambda *args: lax.map(lambda a: function(*a), args), *(x[None] for x in args)
    )


def test_many_channels_are_moved_last_only_within_a_loop():
    convolve = functools.partial(lax.conv, window_strides=(1, 1), padding="SAME")
    x, w = ramp(2, 4, 16, 12, 12) % 5, ramp(32, 16, 3, 3) % 3
    assert rules(lambda x, w: lax.map(lambda x: convolve(x, w), x), x, w) == {"channels_last"}
    assert not rules(convolve, x[0], w)


def layer(x, w):
    y = lax.conv(x, w, (1, 1), "SAME")
    return lax.reduce_window(y, -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "SAME")


def test_no_scatter_is_left_of_a_pooling_gradient():
    function, args = with_gradients(layer), (ramp(1, 2, 8, 8) % 7, ramp(2, 2, 3, 3) % 3)
    assert rules(function, *args, scatter="all") == {"select_the_winners"}
    assert "stablehlo.select_and_scatter" not in cj.jit(function, scatter="all").lower(*args).as_text()


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.bfloat16])
def test_a_pooling_gradient_in_a_narrow_float(dtype):
    def gradient(x):
        lowest = np.array(-np.inf if dtype != jnp.float8_e4m3fn else jnp.finfo(dtype).min, dtype)
        pooled, backward = jax.vjp(lambda x: lax.reduce_window(x, lowest, lax.max, (3,), (2,), "SAME"), x)
        return backward(jnp.ones_like(pooled))

    assert rules(gradient, (ramp(9) * 5 % 7).astype(dtype), scatter="all") == {"select_the_winners"}


def test_the_gradient_of_a_global_average_is_left_alone():
    mean = jax.grad(
        lambda x: (lax.reduce_window(x, 0.0, lax.add, (1, 1, 8, 8), (1, 1, 8, 8), "VALID") ** 2).sum()
    )
    assert "window_to_shifts" not in rules(mean, ramp(16, 64, 8, 8) % 3)


def test_under_shard_map_with_replicated_weights(any_size):
    mesh, specs = Mesh(jax.devices()[:2], ["i"]), (P("i"), P())
    sharded = with_gradients(jax.shard_map(layer, mesh=mesh, in_specs=specs, out_specs=P("i")))
    args = ramp(4, 2, 8, 8) % 7, ramp(2, 2, 3, 3) % 3
    assert len(cj.explain(sharded, *args).rewrites) >= 5
    assert_same(cj.jit(sharded)(*args), jax.jit(sharded)(*args))


@pytest.mark.parametrize(("channels", "is_rewritten"), [(1, True), (32, False)])
def test_only_a_convolution_of_few_channels_is_a_stencil(channels, is_rewritten):
    fired = rules(layer, ramp(2, channels, 32, 32) + 1, ramp(channels, channels, 3, 3) % 3 + 1)
    assert ("convolution_to_shifts" in fired) == is_rewritten
