"""Generated programs against ``jax.jit``. Set SEEDS to run more of them."""

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_clusterjit as cj
from jax_clusterjit._passes.scatter import cost, kernels
from jax_clusterjit._passes.scatter.judge import Judge
from tests.scatter import generate
from tests.scatter.support import assert_same, has_scatter, rules
from tests.seeds import seeds

pytestmark = pytest.mark.usefixtures("every_legal_rewrite")


@pytest.mark.parametrize("seed", seeds(18))
def test_any_scatter_in_every_mode(seed):
    scatter, operand, indices, updates = generate.raw_scatter(np.random.default_rng(seed))

    def function(operand, moving, updates):
        return scatter(operand, moving, updates), scatter(operand, indices, updates)

    expected = jax.jit(function)(operand, indices, updates)
    assert_same(
        cj.jit(function, backend="interpreter")(operand, indices, updates), expected, signed_zeros=False
    )
    for mode in ("auto", "all") if seed % 3 else ("auto", "simple"):
        lowered = cj.jit(function, scatter=mode).lower(operand, indices, updates)
        assert_same(lowered.compile()(operand, indices, updates), expected)
        assert mode != "all" or not has_scatter(lowered)


def plain(function, inputs):
    return function, lambda f: f, inputs()


def under_vmap(function, inputs):
    return function, jax.vmap, inputs(3)


def under_partial_vmap(function, inputs):
    return function, lambda f: jax.vmap(f, (0, 0, None)), (*inputs(3)[:2], inputs()[2])


def in_scan(function, inputs):
    def loop(x, pools, indices):
        return lax.scan(lambda x, step: (function(x, *step), x.ravel()[step[1][0]]), x, (pools, indices))

    return loop, lambda f: f, (inputs()[0], *inputs(6)[1:])


def in_batched_while(function, inputs):
    def loop(x, pool, moving):
        return lax.while_loop(
            lambda s: s[0] < moving[0], lambda s: (s[0] + 1, function(s[1], pool, moving + s[0])), (0, x)
        )

    return loop, jax.vmap, inputs(4)


def in_shard_map(function, inputs):
    mesh = Mesh(jax.devices("cpu")[:2], ("lanes",))
    specs = {"in_specs": (P("lanes"), P("lanes"), P()), "out_specs": P("lanes")}
    return jax.shard_map(jax.vmap(function), mesh=mesh, **specs), lambda f: f, (*inputs(4)[:2], inputs(2)[2])


@pytest.mark.parametrize("seed", seeds(6))
@pytest.mark.parametrize(
    "nest", [plain, under_vmap, under_partial_vmap, in_scan, in_batched_while, in_shard_map]
)
def test_chains_of_updates(nest, seed):
    function, outer, args = nest(*generate.update_chain(np.random.default_rng([seed, len(nest.__name__)])))
    mode = "all" if seed % 6 == 5 else "auto"
    assert_same(outer(cj.jit(function, scatter=mode))(*args), outer(jax.jit(function))(*args))


@pytest.mark.parametrize("seed", seeds(6))
@pytest.mark.parametrize("form", ["select", "concatenate", "gather"])
def test_each_form_of_a_chain(form, seed, monkeypatch):
    # The cost model would always choose the same form for arrays this small.
    monkeypatch.setattr(
        cost.chains, "rank_forms", lambda writes, *_: [(form, len(writes), cost.Estimate(1, 1))]
    )
    function, args = generate.slab_chain(np.random.default_rng(seed))
    assert_same(cj.jit(function)(*args), jax.jit(function)(*args))
    is_all_rewritten = not cj.explain(function, *args).skipped
    assert not (is_all_rewritten and has_scatter(cj.jit(function).lower(*args)))


def moving_scatter(rng):
    scatter, *args = generate.raw_scatter(rng)
    return scatter, args


def looped_scatter(rng):
    scatter, args = moving_scatter(rng)
    return lambda x, i, v: lax.fori_loop(0, 2, lambda n, x: scatter(x, i + n.astype(i.dtype), v), x), args


def any_chain(rng):
    function, inputs = generate.update_chain(rng)
    function, outer, args = generate.pick(rng, [plain, under_vmap, in_scan, in_shard_map])(function, inputs)
    return outer(function), args


REACHED_BY = {
    "flatten_indices": moving_scatter,
    "scatter_to_slice": looped_scatter,
    "writes_to_select": generate.repeated_points,
    "write_in_place": any_chain,
    "reads_before_write": any_chain,
    "hold_reads": generate.rank_one_updates,
    "fuse_short_axes": generate.short_contraction,
}


@pytest.mark.parametrize("seed", seeds(2))
@pytest.mark.parametrize("rule", REACHED_BY)
def test_a_rule_that_others_would_forestall(rule, seed, monkeypatch):
    accepts = Judge.accepts
    monkeypatch.setattr(
        Judge, "accepts", lambda judge, name, *a, **k: name == rule and accepts(judge, name, *a, **k)
    )
    monkeypatch.setattr(kernels, "_fits", lambda loop: False)
    rng = np.random.default_rng(seed)
    programs = (REACHED_BY[rule](rng) for _ in range(300))
    function, args = next(p for p in programs if rule in {r.rule for r in cj.explain(p[0], *p[1]).rewrites})
    assert_same(cj.jit(function)(*args), jax.jit(function)(*args), signed_zeros=rule != "fuse_short_axes")


@pytest.mark.parametrize("seed", seeds(3))
def test_short_sorts(seed):
    rng = np.random.default_rng(seed)
    shape, count = rng.integers(2, 12, rng.integers(1, 4)), int(rng.integers(1, 4))
    arrays = [generate.awkward(rng, shape, generate.pick(rng, generate.DTYPES[:7])) for _ in range(count)]
    options = {"dimension": int(rng.integers(len(shape))), "num_keys": int(rng.integers(count)) + 1}

    def function(first, *others):
        return lax.sort(
            [first.at[0].set(-first[1] if first.dtype.kind == "f" else first[1]), *others], **options
        )

    assert "fuse_short_axes" in rules(function, *arrays)


@pytest.mark.parametrize("seed", seeds(6))
def test_gradients(seed):
    function, inputs = generate.update_chain(np.random.default_rng(seed), differentiable=True)
    args = inputs()

    def gradient(jitted):
        return jax.grad(lambda *args: (jitted(*args) ** 2).sum(), (0, 1))(*args)

    mode = "all" if seed % 3 == 2 else "auto"
    assert_same(gradient(cj.jit(function, scatter=mode)), gradient(jax.jit(function)), signed_zeros=False)


@pytest.mark.parametrize("seed", seeds(3))
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_operands(axis_type, seed):
    rng = np.random.default_rng(seed)
    x, rows = generate.awkward(rng, (8, 6)), rng.integers(-2, 8, 3)
    mode = ("auto", "simple", "all")[seed % 3]
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(axis_type,), devices=jax.devices("cpu")[:4])
    x = jax.device_put(x, NamedSharding(mesh, P("rows")))

    def function(x, columns):
        return jax.vmap(lambda row: row.at[1:-1].set(row[2:]).at[columns].add(1.0).at[columns[0]].max(0.5))(x)

    with jax.set_mesh(mesh):
        actual, expected = cj.jit(function, scatter=mode)(x, rows), jax.jit(function)(x, rows)
    assert_same(actual, expected)
    assert actual.sharding.is_equivalent_to(expected.sharding, 2)
