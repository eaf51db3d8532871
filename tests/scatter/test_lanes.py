"""Loops that run a block of lanes at a time. One that let two lanes meet would give another result."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_clusterjit as cj
from jax_clusterjit._passes.scatter import cost
from jax_clusterjit._passes.scatter.lanes import region
from tests.scatter.support import assert_same, awkward, ramp, rules

LANES = 11


@pytest.fixture
def small_blocks(monkeypatch):
    """Of 8 lanes, so that the second overlaps the first."""
    monkeypatch.setattr(region, "MIN_LANES", 2)
    monkeypatch.setattr(cost.lanes, "BLOCK_SIZES", (8,))
    monkeypatch.setattr(cost.lanes, "blocks", lambda *_: cost.Estimate(1e9, 1))
    monkeypatch.setattr(cost, "MEMORY_SLACK", 1e9)


def position(x):
    return jnp.nan_to_num(x).astype(int) % 9 - 1


def trips_of_its_own(x):
    return lax.while_loop(
        lambda s: s[0] < position(x[0, 0]), lambda s: (s[0] + 1, s[1].at[s[0]].add(1)), (0, x)
    )[1]


def draw(x, i):
    key = jax.random.fold_in(jax.random.key(0), position(x[0, 0]))
    first, second = jax.random.split(jax.random.wrap_key_data(jax.random.key_data(key)))
    return x + jax.random.randint(first, x.shape, 0, 3) + jax.random.randint(second, (), 0, 3)


# Steps of one lane. Its matrix is as large as a block, so that a swap of axes keeps every shape.
STEPS = {
    "rows": lambda x, i: x.at[i].set(x[i - 1] + 1),
    "columns": lambda x, i: x.at[:, 3 * i].add(x[:, i]),
    "windows": lambda x, i: lax.dynamic_update_slice(x, lax.dynamic_slice(x, (i, 4 * i), (2, 3)), (3 * i, i)),
    "slices": lambda x, i: x.at[1::2, :3].multiply(x[::2, 5:]),
    "own indices": lambda x, i: x.at[position(x[0, :3]), i].add(x[position(x[1, :3]), position(x[2, 0])]),
    "own row": lambda x, i: x.at[position(x[0, 0])].set(jnp.take(x, position(x[1, 1]), 1, fill_value=5)),
    "shared indices": lambda x, i: x.at[jnp.array([1, 9, 1]) * i].max(x[jnp.array([2, 0, i])]),
    "along rows": lambda x, i: jnp.take_along_axis(x, position(x) % 8, 1),
    "a table": lambda x, i: jnp.asarray(ramp(9, 8))[position(x[i])],
    "into zeros": lambda x, i: jnp.zeros_like(x).at[i].set(x[0]).at[position(x[0, 0])].add(1),
    "joins": lambda x, i: jnp.pad(jnp.roll(x, 3, 1)[1:], ((0, 1), (0, 0))) + jnp.stack(list(x[::-1]), 1),
    "reshapes": lambda x, i: x.T.reshape(2, 4, 8).transpose(1, 0, 2).reshape(8, 8) + x[0] * x[:, :1],
    "sums": lambda x, i: x.sum(0) + x.sum(1, keepdims=True) + x[:2].sum() + jnp.cumsum(x, 1),
    "a sum of zeros": lambda x, i: x.at[0].set((x * 0)[:2].sum(0)),
    "a long sum": lambda x, i: x - x.sum(),
    "extremes": lambda x, i: x.max(0) - x.min(1)[:, None],
    "searches": lambda x, i: x.at[0].set(x.argmax(0) + 8 * x.argmin(1)).at[1].set((x > 0).argmax(1)),
    "products": lambda x, i: (x @ x.T + ramp(8, 8) @ x + x[0] @ ramp(8, 8)) % 5,
    "batched products": lambda x, i: x + jnp.einsum("ij,ji->j", x, x) % 5,
    "positions": lambda x, i: jnp.where(jnp.arange(8)[:, None] > i, x, jnp.eye(8)),
    "bytes": lambda x, i: lax.bitcast_convert_type(position(x), np.uint8).sum(-1).astype(x.dtype),
    "a branch": lambda x, i: lax.cond(i % 2, lambda: x.T, lambda: jnp.ones_like(x)),
    "a branch of its own": lambda x, i: lax.cond(x[0, 0] > 0, lambda: x.at[i].set(2), lambda: x),
    "a scan": lambda x, i: lax.scan(lambda c, row: (c + row, c), jnp.zeros(8), x, reverse=True)[1],
    "a while of its own": lambda x, i: trips_of_its_own(x),
    "random bits": draw,
}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("case", STEPS)
def test_each_operation(case):
    loop = jax.vmap(lambda x: lax.fori_loop(0, 3, lambda i, x: STEPS[case](x, i), x))
    assert "lanes_innermost" in rules(loop, awkward(np.random.default_rng(len(case)), (LANES, 8, 8)))


def along(axis, *index):
    return (slice(None),) * axis + index


# Steps of a cube, any axis of which might be the lanes.
ALONG_ANY_AXIS = [
    lambda x, i, a, b: x.at[along(a, i)].set(x[along(b, i + 1)]),
    lambda x, i, a, b: x.at[along(a, np.arange(LANES) // 2)].add(x),
    lambda x, i, a, b: x[along(a, position(x[along(b, i)][0]))],
    lambda x, i, a, b: jnp.take_along_axis(x, position(x.swapaxes(a, b)) % LANES, a),
    lambda x, i, a, b: x.swapaxes(a, b) + 1,
    lambda x, i, a, b: x + jnp.expand_dims(x.max(a), b),
    lambda x, i, a, b: jnp.roll(x, 1, a),
    lambda x, i, a, b: jnp.flip(x, a),
    lambda x, i, a, b: jnp.cumsum(x, a) % 7,
    lambda x, i, a, b: x + lax.broadcasted_iota(x.dtype, x.shape, a),
    lambda x, i, a, b: x + np.expand_dims(ramp(LANES, LANES), a),
    lambda x, i, a, b: lax.pad(x, 1.0, [(1, -1, 0) if axis == a else (0, 0, 0) for axis in range(3)]),
    lambda x, i, a, b: lax.collapse(x, a // 2, a // 2 + 2)[along(a // 2, slice(None, None, -1))].reshape(
        x.shape
    ),
    lambda x, i, a, b: x + jnp.expand_dims(jnp.tensordot(x, x[0, 0], (a, 0)), b) % 3,
    lambda x, i, a, b: x + jnp.expand_dims((x * x.swapaxes(a, b)).sum(a), a) % 3,
    lambda x, i, a, b: jnp.moveaxis(
        lax.scan(lambda c, y: (y, c), x[along(b, 0)], jnp.moveaxis(x, a, 0))[1], 0, a
    ),
    lambda x, i, a, b: x + jax.random.randint(jax.random.key(i), x.shape[a:], 0, 3),
]


@pytest.mark.usefixtures("small_blocks")
def test_random_steps_along_any_axis():
    def run(steps, x):
        def step(i, x):
            return functools.reduce(lambda x, one: ALONG_ANY_AXIS[one[0]](x, i, *one[1:]), steps, x)

        return lax.fori_loop(0, 2, step, x)

    rng, fired = np.random.default_rng(0), []
    for first in 2 * list(range(len(ALONG_ANY_AXIS))):
        steps = [(number, *rng.integers(3, size=2).tolist()) for number in (first, rng.integers(8))]
        x = rng.integers(0, 9, (LANES,) * 3).astype(np.float32)
        fired.append("lanes_innermost" in rules(functools.partial(run, steps), x))
    assert 3 < sum(fired) < len(fired) - 3


def recurrence(x):
    return lax.fori_loop(1, len(x), lambda i, y: y.at[i].set(jnp.maximum(y[i - 1] - 1, y[i])), x)


def there_and_back(x):
    total, partial = lax.scan(lambda total, term: (total + term, total), 0.0, 2 * x)
    return lax.scan(lambda c, term: (c - term,) * 2, total, partial, reverse=True)


def counted(x):
    return lax.while_loop(
        lambda s: s[0] < 4, lambda s: (s[0] + 1, s[1].at[s[0]].add(1), s[2] * 2), (0, x, np.ones(3))
    )


AROUND = {
    "a corner of the result": jax.vmap(lambda x: recurrence(x)[-1]),
    "a sum of the result": jax.vmap(lambda x: ((y := recurrence(x)) * x + y[::-1]).sum()),
    "a sum and the result": jax.vmap(lambda x: (y := recurrence(x), y.max())),
    "a sum over the lanes": lambda x: jax.vmap(recurrence)(x).sum(0),
    "a sum of two loops": jax.vmap(lambda x: (recurrence(x) * recurrence(-x)).sum()),
    "two loops in turn": jax.vmap(there_and_back),
    "a result of the first that is also returned": jax.vmap(lambda x: (y := recurrence(x), recurrence(-y))),
    "results without lanes": jax.vmap(counted, out_axes=(None, 0, None)),
    "an operand by rows and whole": lambda x: jax.vmap(lambda row: recurrence(row + x[:, 0]))(x),
    "an operand by rows and by columns": lambda x: jax.vmap(recurrence)(x + x.T),
    "within a loop that mixes lanes": lambda x: lax.fori_loop(
        0, 2, lambda i, x: jax.vmap(recurrence)(x).T, x
    ),
    "two maps": lambda x: jax.vmap(jax.vmap(recurrence))(jnp.stack([x, -x], 1)),
    "a while under two maps": lambda x: jax.vmap(recurrence)(
        jax.vmap(jax.vmap(trips_of_its_own))(x[..., None, None])[..., 0, 0]
    ),
    "a gradient": jax.grad(lambda x: (jax.vmap(there_and_back)(x)[1] ** 2).sum()),
    "keys": lambda x: jax.random.key_data(
        jax.vmap(lambda n: lax.fori_loop(0, 3, lambda i, k: jax.random.fold_in(k, n), jax.random.key(0)))(
            position(x[0])
        )
    ),
}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("case", AROUND)
def test_what_stands_around_the_loop(case):
    assert "lanes_innermost" in rules(AROUND[case], ramp(LANES, LANES) % 7)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.uint8])
def test_other_types(dtype):
    with jax.enable_x64(True):
        assert "lanes_innermost" in rules(jax.vmap(recurrence), ramp(LANES, 5, dtype=dtype))


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    "case", ["rows", "own indices", "products", "searches", "a scan", "a while of its own"]
)
def test_within_a_shard_map(case):
    mesh, x = jax.sharding.Mesh(jax.devices("cpu")[:2], ("x",)), ramp(2 * LANES, 8, 8) % 5
    loop = jax.vmap(lambda x: lax.fori_loop(0, 2, lambda i, x: STEPS[case](x, i), x))
    mapped = jax.shard_map(
        loop, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"), check_vma=case != "a scan"
    )
    assert "lanes_innermost" in rules(mapped, x)


@pytest.mark.usefixtures("small_blocks")
def test_a_nested_function_keeps_its_mode():
    step = cj.jit(lambda x, i: x.at[i].add(x[i - 1]), scatter="off")
    loop = jax.vmap(lambda x: lax.fori_loop(1, 4, lambda i, x: step(x, i), x))
    assert "lanes_innermost" not in rules(loop, ramp(LANES, 5))


def test_the_cost_model_takes_a_recurrence_and_leaves_a_few_writes():
    x = ramp(1000, 256)
    assert "lanes_innermost" in rules(jax.vmap(recurrence), x)
    few = jax.vmap(lambda x: lax.fori_loop(1, 4, lambda i, y: y.at[i].set(y[i - 1]), x))
    assert "lanes_innermost" not in rules(few, x)


@pytest.mark.parametrize("donated", [(), (0,)])
def test_peak_memory_stays_within_a_tenth(donated):
    def peak(jit):
        stats = (
            jit(jax.vmap(recurrence), donate_argnums=donated)
            .lower(ramp(1000, 256))
            .compile()
            .memory_analysis()
        )
        held = stats.argument_size_in_bytes + stats.output_size_in_bytes + stats.temp_size_in_bytes
        return held - stats.alias_size_in_bytes

    assert peak(cj.jit) <= 1.1 * peak(jax.jit)


def test_lanes_that_are_split_over_devices_stay_as_they_are():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("x",))
    x = jax.device_put(ramp(1000, 256), jax.NamedSharding(mesh, jax.P("x")))
    assert "all-" not in cj.jit(jax.vmap(recurrence)).lower(x).compile().as_text()
    assert_same(cj.jit(jax.vmap(recurrence))(x), jax.jit(jax.vmap(recurrence))(x))


@pytest.mark.usefixtures("small_blocks")
def test_a_maximum_that_xla_gives_to_its_library_is_left_there():
    loop = jax.vmap(lambda x: lax.fori_loop(0, 2, lambda i, x: x.at[i].set(x[2:].max(0)), x))
    assert "lanes_innermost" not in rules(loop, awkward(np.random.default_rng(0), (LANES, 6, 128)))


@pytest.mark.usefixtures("small_blocks")
def test_a_constant_divisor_rounds_as_before():
    def whole_parts(x, divisor):
        return lax.fori_loop(1, len(x), lambda i, x: x.at[i].set(jnp.floor(x[i] / divisor) + x[i - 1]), x)

    divisors = np.arange(41, 41 + LANES, dtype=np.float32)
    function = functools.partial(jax.vmap(whole_parts), divisor=divisors)
    assert "lanes_innermost" not in rules(function, np.tile(divisors[:, None], 8))
