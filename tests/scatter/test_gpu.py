"""The GPU's rewrites. Without a GPU they run on the CPU, which must give the same results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_clusterjit as cj
from jax_clusterjit._passes import pipeline, scatter
from jax_clusterjit._passes.target import Target
from tests.scatter import generate
from tests.scatter.support import assert_same, awkward, ramp
from tests.seeds import seeds

LARGE = jax.ShapeDtypeStruct((4096, 4096), np.float32)


@pytest.fixture(autouse=True)
def default_device():
    """Unlike the other scatter tests, these are not kept to the CPU."""


@pytest.fixture
def lowered_as_for_a_gpu(monkeypatch):
    monkeypatch.setattr("jax_clusterjit._compat.lowering_platforms", lambda ctx: ("cuda",))


def fired(function, *args, platforms=("cuda",)):
    jaxpr, log = jax.make_jaxpr(function)(*args), scatter.Log()
    pipeline.optimize(jaxpr, "auto", Target(platforms, read_only=frozenset(range(len(args)))), log)
    return {rewrite.rule for rewrite in log.rewrites}


def smooth(u):
    return u.at[1:-1, 1:-1].set((u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4)


def repeated(step, length=100, **options):
    return lambda x: lax.scan(lambda x, i: (step(x, i), None), x, jnp.arange(length), **options)[0]


def until_done(step):
    return lambda x: lax.while_loop(
        lambda s: s[0] < s[1][0, 0], lambda s: (s[0] + 1, step(*s[::-1])), (0, x)
    )[1]


def guarded(x, i):
    return jnp.where(i % 3 > 0, x.at[i].set(1.0), x)


def descend(rate):
    return lambda x: x - rate(x) * jax.grad(lambda x: (x[x[0, :64].astype(int)] ** 2).sum())(x)


@pytest.mark.parametrize(
    "function, shape, rules",
    [
        (smooth, (4096, 4096), {"writes_to_select"}),
        (repeated(lambda u, _: smooth(u)), (4096, 4096), {"writes_to_select", "unroll_loop"}),
        (
            until_done(lambda x, i: x.at[i].set(1.0)),
            (4096, 4096),
            {"unroll_loop", "mask_the_update", "reads_before_write"},
        ),
        (until_done(lambda x, i: x / 2), (64, 64), {"unroll_loop"}),
        (until_done(lambda x, i: x / 2), (4096, 4096), set()),
        (lambda x: lax.while_loop(lambda s: s[0] < 9, lambda s: (s[0] + 1, s[1] / 2), (0, x)), (8,), set()),
        (until_done(guarded), (4096, 4096), {"mask_the_update"}),
        (repeated(guarded, unroll=2), (64, 64), set()),
        (descend(lambda x: 0.5), (4096, 4096), {"accumulate_in_place"}),
        (descend(lambda x: x[0, 0]), (4096, 4096), set()),
        (repeated(lambda x, _: jnp.tanh(x @ x)), (16, 16), {"unroll_loop"}),
        (repeated(lambda x, _: jnp.tanh(x @ x)), (4096, 4096), set()),
        (repeated(lambda x, _: jnp.tanh(x @ x), unroll=2), (16, 16), set()),
        (repeated(lambda x, _: jnp.linalg.inv(x)), (16, 16), set()),
        (repeated(lambda x, i: (jax.debug.print("{}", i), x + 1)[1]), (16, 16), set()),
    ],
)
def test_what_fires_and_what_holds_back(function, shape, rules):
    assert fired(function, jax.ShapeDtypeStruct(shape, np.float32)) == rules


@pytest.mark.parametrize("platforms", [("tpu",), ("rocm",), ("cpu", "cuda")])
def test_other_platforms_get_only_rewrites_that_remove_work(platforms):
    assert not fired(repeated(lambda u, _: smooth(u)), LARGE, platforms=platforms)
    assert fired(until_done(guarded), LARGE, platforms=platforms) == {"mask_the_update"}


@pytest.mark.parametrize("loop", [repeated, until_done])
def test_symbolic_shapes_pass_through(loop):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n + 3, 8"), np.float32)
    function = loop(lambda x, i: guarded(smooth(x), i))
    ours, theirs = (jax.export.export(jit(function), platforms=["cuda"])(spec) for jit in (cj.jit, jax.jit))
    for operation in ("stablehlo.scatter", "stablehlo.optimization_barrier"):
        assert ours.mlir_module().count(operation) == theirs.mlir_module().count(operation)


def test_the_platform_is_the_one_that_is_lowered_for():
    def has_scatter(platform):
        return (
            "stablehlo.scatter"
            in jax.export.export(cj.jit(smooth), platforms=[platform])(LARGE).mlir_module()
        )

    assert (has_scatter("cuda"), has_scatter("tpu")) == (False, True)


@pytest.mark.usefixtures("lowered_as_for_a_gpu")
@pytest.mark.parametrize("seed", seeds(8))
def test_any_unrolled_scan(seed):
    rng = np.random.default_rng(seed)
    length, reverse = generate.pick(rng, [4, 7, 16, 17, 23, 50]), seed % 2 == 0
    reads, stacks = seed % 3 > 0, seed % 4 > 0

    def step(state, row):
        count, key, table = state
        table = table.at[count % 5].add(table[(count + 2) % 5] if row is None else row)
        key = jax.random.split(key)[0] if seed % 5 == 0 else key
        return (count + 1, key, jnp.clip(table, -9, 9)), (table[1], count, key) if stacks else None

    def function(table, rows):
        results = lax.scan(step, (0, jax.random.key(0), table), rows if reads else None, length, reverse)
        return jax.tree.map(lambda x: x if isinstance(x.dtype, np.dtype) else jax.random.key_data(x), results)

    args = awkward(rng, (5, 3)), awkward(rng, (length, 3))
    assert "unroll_loop" in fired(function, *args)
    assert_same(cj.jit(function)(*args), jax.jit(function)(*args), signed_zeros=False)


@pytest.mark.usefixtures("lowered_as_for_a_gpu")
@pytest.mark.parametrize("outer", [lambda f: f, jax.vmap])
@pytest.mark.parametrize("rows", [4, 1 << 18])
def test_an_unrolled_while_stops_where_it_did(outer, rows):
    def collatz(start):
        def step(state):
            n, count, path = state
            return jnp.where(n % 2, 3 * n + 1, n // 2), count + 1, path.at[count].set(1 / (n - 1))

        return lax.while_loop(lambda state: state[0] > 1, step, (start, 0, jnp.zeros((rows, 8))))

    ours, theirs, starts = (
        outer(cj.jit(collatz)),
        outer(jax.jit(collatz)),
        np.array([[1, 2], [4, 1], [8, 6], [7, 3]]),
    )
    for start in starts if outer is jax.vmap else starts.ravel():
        assert_same(ours(start), theirs(start))
    assert "unroll_loop" in fired(outer(collatz), start)


@pytest.mark.parametrize("platform, rule", [("cpu", "double_buffer"), ("cuda", "unroll_loop")])
@pytest.mark.parametrize("length", [16, 17])
def test_steps_are_not_regrouped(platform, rule, length, monkeypatch):
    def step(state, _):
        u, scale, time = state
        return (smooth(u), scale * 1e20, time + 0.1), time

    def function(u, scale):
        return lax.scan(step, (u, scale * 1e20, u[0, 1]), length=length)

    monkeypatch.setattr("jax_clusterjit._compat.lowering_platforms", lambda ctx: (platform,))
    args = jax.device_put(
        (ramp(512, 512), np.float32(0)), jax.devices("cpu" if platform == "cpu" else None)[0]
    )
    assert rule in fired(function, *args, platforms=(platform,))
    ((_, *ours), times), ((_, *theirs), expected) = (jit(function)(*args) for jit in (cj.jit, jax.jit))
    assert_same((ours, times), (theirs, expected))


@pytest.mark.usefixtures("lowered_as_for_a_gpu")
def test_an_unrolled_scan_within_a_shard_map():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "lanes")

    @jax.shard_map(mesh=mesh, in_specs=jax.P(None, "lanes"), out_specs=jax.P(None, "lanes"))
    def sums(rows):
        return lax.scan(lambda total, row: (total + row, total), rows[0], rows)[1]

    assert fired(sums, ramp(23, 4)) == {"unroll_loop"}
    assert_same(cj.jit(sums)(ramp(23, 4)), jax.jit(sums)(ramp(23, 4)))


@pytest.mark.usefixtures("lowered_as_for_a_gpu", "every_legal_rewrite")
@pytest.mark.parametrize("seed", seeds(8))
def test_chains_in_a_loop(seed):
    step, args = generate.slab_chain(np.random.default_rng(seed))

    def function(x, pool):
        return lax.scan(lambda x, _: (jnp.clip(step(x, pool), -9, 9), x), x, length=7)

    assert_same(cj.jit(function)(*args), jax.jit(function)(*args), signed_zeros=False)
