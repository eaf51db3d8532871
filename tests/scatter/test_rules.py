"""Each rule fires where it pays, and holds back where it is illegal or would lose."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jax_clusterjit as cj
from tests.scatter.support import assert_same, awkward, has_scatter, ramp, rules

RNG = np.random.default_rng(0)
GRID = awkward(RNG, (300, 300))
ORDER = RNG.permutation(100_000)
FRAMES = (np.arange(400)[:, None] * 250 + np.arange(500)).ravel()
IN = slice(1, -1)


def smooth(u):
    return u.at[IN, IN].set(u[2:, IN] + u[:-2, IN] + u[IN, 2:] + u[IN, :-2])


def looped(step, count=4):
    return lambda x, *rest: lax.fori_loop(0, count, lambda i, x: step(x, i, *rest), x)


def running_rows(x):
    for i in range(len(x)):
        x = x.at[i].set(2 * x[i - 1] + x[i])
    return x


def squared(x):
    return x * x


def leapfrog(fields, _):
    first, second = fields
    first = first.at[:-1].add(second[1:] - second[:-1])
    return first, second.at[1:].add(first[1:] - first[:-1])


def recurrence(x):
    table = jnp.zeros((len(x), 8)).at[:, 0].set(1.0).at[:, 1].set(x)
    for k in range(2, 8):
        table = table.at[:, k].set(2 * x * table[:, k - 1] - table[:, k - 2])
    return table


def butterfly(x):
    x = (x + 1).reshape(-1, 2, 4)
    return x.at[:, 0].set(x[:, 0] + x[:, 1]).at[:, 1].set(x[:, 0] - x[:, 1])


def unpack(v):
    out = jnp.zeros(60)
    for i in range(50):
        out = out.at[7 * i % 60].set(v[49 - i])
    return out


def trace_until(limit, peek=False):
    def step(state):
        i, total, trace = state
        trace = trace.at[i].set(i + 1.0)
        return i + 1, total + (trace[i - 1, 0] if peek else 0), trace

    return lax.while_loop(lambda state: state[0] < limit, step, (0, 0.0, jnp.zeros((512, 8))))


def descend(table, rows, rate):
    return table - rate * jax.grad(lambda t: (t[rows] ** 2).sum())(table)


def swap(x, i, picks):
    return x.at[i].set(x[picks[i]]).at[picks[i]].set(x[i])


def history(x, count=30):
    steps = jnp.zeros((count, *x.shape))
    for t in range(count):
        x = x - jnp.roll(x, 1, -1)
        steps = steps.at[t].set(x)
    return steps


def swing(x, i):
    force = jnp.sin(x[:, 0])
    return x.at[:, i + 1].add(force).at[:, i + 5].subtract(force)


def segment_sums(count):
    return jax.vmap(lambda values, ids: jax.ops.segment_sum(values, ids, count), (0, None))


def set_in_each_row(x, i):
    return jax.vmap(lambda row, i: row.at[i].set(7.0))(x, i)


def ids(bound, count):
    return RNG.integers(-2, bound + 2, count).astype(np.int32)


FIRES = {
    "stencil": ("stencil_by_rows", smooth, GRID),
    "odd and even": ("stencil_by_rows", lambda u: u.at[:, ::2].set(u[:, 1::2]).at[:, 1::2].set(-0.0), GRID),
    "interleaving": (
        "writes_to_select",
        lambda u: jnp.ones((len(u), 2 * len(u.T))).at[:, ::2].set(u).at[:, 1::2].set(-u),
        GRID,
    ),
    "permutation": ("writes_to_select", lambda x: jnp.zeros_like(x).at[ORDER].set(x), ramp(100_000)),
    "columns from earlier columns": ("writes_to_select", recurrence, ramp(50_000) % 3),
    "halves from both halves": ("writes_to_select", butterfly, ramp(400_000)),
    "slabs": ("writes_to_concatenate", running_rows, ramp(8, 50_000)),
    "slabs out of order": (
        "writes_to_concatenate",
        lambda x: x.at[3].add(x[1] * x[2]).at[1].set(x[1] * x[0]).at[2].set(x[2] * x[0]),
        ramp(4, 100_000),
    ),
    "elements": ("writes_to_gather", looped(lambda x, _, v: x + unpack(v * x[0])), ramp(60), ramp(50)),
    "guarded write": ("mask_the_update", lambda u, i: jnp.where(i > 0, u.at[i].set(1.0), u), GRID, 3),
    "batched while": ("mask_the_update", jax.vmap(trace_until), np.arange(8)),
    "batched switch": (
        "mask_the_update",
        jax.vmap(lambda x, i: lax.switch(i, [lambda: x, lambda: x.at[i].add(1), lambda: x.at[-i].set(2)])),
        GRID,
        ids(3, 300),
    ),
    "read after write": ("undo_the_update", jax.vmap(lambda n: trace_until(n, peek=True)), np.arange(8)),
    "embedding": (
        "accumulate_in_place",
        lambda t, r: descend(t, r, 0.5),
        ramp(2000, 32),
        ids(2000, 9) % 2000,
    ),
    "one-hot sum": (
        "sum_the_values",
        lambda u, i: set_in_each_row(jnp.zeros_like(u), i).sum(1),
        GRID,
        ids(300, 300),
    ),
    "short rows": ("compare_with_iota", set_in_each_row, ramp(30_000, 3), ids(3, 30_000)),
    "shared ids": ("index_major", segment_sums(50), ramp(32, 2000), ids(50, 2000)),
    "float8": (
        "set_bits",
        looped(lambda x, i: x.at[i].set(x[i + 1])),
        ramp(200, 64, dtype=jnp.float8_e4m3fn),
    ),
    "patch": (
        "hold_values",
        looped(lambda u, _: u.at[1:51, 1:51].set(sum(u[k : k + 50, :50] for k in range(6)))),
        GRID,
    ),
    "added patch": ("write_in_place", looped(lambda u, _: u.at[4:44, 4:44].add(GRID[:40, :40])), GRID),
    "scaled run": (
        "write_in_place",
        looped(lambda x, i: x.at[5:105].set(2 * x[5:105] + x[6:106] + i)),
        ramp(100_000),
    ),
    "squared patch": (
        "write_in_place",
        looped(lambda u, _: u.at[4:44, 4:44].set(squared(u[4:44, 4:44] + 1)), 2),
        GRID,
    ),
    "fields in turn": ("hold_result", looped(leapfrog), (ramp(300, 300, dtype=np.complex64),) * 2),
    "gradient of a stencil": (
        "share_pads",
        jax.grad(lambda u: squared(smooth(smooth(u))).sum()),
        ramp(300, 300).astype(np.float16) % 3,
    ),
    "masked columns of subnormals": (
        "mask_the_update",
        lambda x, p: jnp.where(p, x.at[3].add(1.0), x),
        np.full((1000, 100), 1e-40, np.float32),
        np.arange(100) < 50,
    ),
    "swap": ("reads_before_write", looped(swap), ramp(50_000), ids(50_000, 4)),
    "row at a counter": ("scatter_to_slice", looped(lambda u, i: u.at[i + 297].add(u[i]), 40), GRID),
    "deposit": ("flatten_indices", lambda u, i: u.at[i, i[::-1]].add(1.0), ramp(50, 50), ids(50, 50_000)),
    "overlapping frames": ("writes_to_select", lambda x: x[::2].at[FRAMES].add(x), ramp(200_000)),
    "elimination": ("hold_reads", looped(lambda u, i: u - (u[:, i, None] + u[i])), GRID),
    "sine in several updates": ("hold_sine", looped(swing), ramp(10_000, 16)),
    "history of a rolled state": ("writes_to_concatenate", history, ramp(100, 200) % 3),
    "sum of components": ("fuse_short_axes", lambda x: x.at[0].set(-0.0).sum(1), ramp(30_000, 3)),
    "triangle by jnp.tril_indices": (
        "writes_to_select",
        lambda v: jnp.zeros((100, 32, 32)).at[:, *jnp.tril_indices(32)].set(v),
        ramp(100, 528),
    ),
    "reading a triangle": ("fold_indices", lambda m: m[jnp.triu_indices(100, 1)], ramp(100, 100)),
    "distances": ("fuse_short_axes", lambda x: squared(x[:, None] - x).sum(2), ramp(300, 3)),
    "scores of an argmax": ("hold_scores", lambda x: jnp.log(jnp.sort(x)).argmax(1), ramp(1000, 40)),
    "stencil loop": ("double_buffer", looped(lambda u, _: smooth(u), 5), GRID),
}

HOLDS_BACK = {
    "row of a carry": ("writes_to_select", looped(lambda u, i: u.at[0].set(1.0 * i)), GRID),
    "constant": ("writes_to_select", lambda x: x + smooth(jnp.sin(GRID)), GRID),
    "repeated indices": ("writes_to_select", lambda x: x.at[ORDER // 20].add(x), ramp(100_000)),
    "overlapping slabs": (
        "writes_to_concatenate",
        lambda x: x.at[:2].set(x[1:] * 2).at[1:].set(x[:2]),
        ramp(3, 100_000),
    ),
    "elements of a large array": (
        "writes_to_gather",
        lambda x: x.at[:60].set(0).at[70].set(1),
        ramp(100_000),
    ),
    "elementwise mask": ("mask_the_update", lambda u, i: jnp.where(u > 0, u.at[i].set(1.0), u), GRID, 3),
    "dense write": (
        "undo_the_update",
        lambda u, i: (lambda y: (jnp.where(i > 0, y, u), y[0]))(u.at[1:].set(1.0)),
        GRID,
        3,
    ),
    "sum used twice": (
        "accumulate_in_place",
        lambda u, i: (lambda g: (u - 2 * g, g))(jnp.zeros_like(u).at[i].add(1.0)),
        GRID,
        ids(300, 4),
    ),
    "sum across lanes": (
        "sum_the_values",
        lambda u, i: set_in_each_row(jnp.zeros_like(u), i).sum(0),
        GRID,
        ids(300, 300),
    ),
    "histogram": ("compare_with_iota", lambda v, i: jax.ops.segment_sum(v, i, 16), ramp(5000), ids(16, 5000)),
    "few ids": ("index_major", segment_sums(5000), ramp(32, 20), ids(5000, 20)),
    "float16": ("set_bits", looped(lambda x, i: x.at[i].set(x[i + 1])), ramp(200, 64, dtype=jnp.float16)),
    "one shifted read": ("hold_values", looped(lambda u, _: u.at[1:51, :50].set(u[:50, :50])), GRID),
    "added rows": ("write_in_place", looped(lambda u, _: u.at[4:44].add(1.0)), GRID),
    "patch that is read once": ("write_in_place", lambda u: 3 * u.at[4:44, 4:44].add(1.0), GRID),
    "whole rows": (
        "writes_to_gather",
        lambda x, v: functools.reduce(lambda x, v: x.at[0].set(v), v, x),
        ramp(1, 1000),
        ramp(200, 1000),
    ),
    "a result that only its loop reads": ("hold_result", looped(lambda u, _: u.at[1:].add(GRID[1:])), GRID),
    "gradient of one step": ("share_pads", jax.grad(lambda u: squared(smooth(u)).sum()), GRID),
    "pads of different arrays": ("share_pads", lambda u: smooth(jnp.pad(u, 1) + jnp.pad(-u, (0, 2))), GRID),
    "recurrence": ("reads_before_write", looped(lambda x, i: x.at[i + 1].set(2 * x[i])), ramp(50_000)),
    "row outside a loop": ("scatter_to_slice", lambda u, i: u.at[i].add(1.0), GRID, 3),
    "a few points": ("flatten_indices", lambda u, i: u.at[i, i].add(1.0), GRID, ids(300, 500)),
    "row of another array": ("hold_reads", looped(lambda u, i, v: jnp.minimum(u, v[i])), GRID, GRID),
    "sine in one update": (
        "hold_sine",
        looped(lambda x, _: x.at[:, 1].add(squared(jnp.sin(x[:, 0])))),
        ramp(10_000, 16),
    ),
    "sum over all pairs": (
        "fuse_short_axes",
        lambda x: (1 / (1 + squared(x[:, None] - x).sum(2) % 2)).sum(1),
        ramp(300, 3),
    ),
    "cheap scores": ("hold_scores", lambda x: (2 * x).argmax(1), ramp(1000, 40)),
    "sum of long rows": ("fuse_short_axes", lambda u: u.at[0].set(0.0).sum(1), GRID),
    "short loop": ("double_buffer", looped(lambda u, _: smooth(u), 3), GRID),
}


@pytest.mark.parametrize("case", FIRES)
def test_fires(case):
    rule, function, *args = FIRES[case]
    assert rule in rules(function, *args)


@pytest.mark.parametrize("case", HOLDS_BACK)
def test_holds_back(case):
    rule, function, *args = HOLDS_BACK[case]
    assert rule not in {rewrite.rule for rewrite in cj.explain(function, *args).rewrites}


@pytest.mark.parametrize("rate", [0.5, np.inf, np.nan])
def test_a_factor_that_is_not_finite_reaches_every_element(rate):
    assert "accumulate_in_place" in rules(descend, ramp(2000, 32) + 1, np.array([3, 3, 7]), rate)


@pytest.mark.parametrize("factor", [np.inf, -np.inf])
def test_an_infinite_factor_multiplies_the_sum_and_not_its_terms(factor):
    def step(x, values, factor):
        return x - factor * jnp.zeros_like(x).at[np.array([1, 1, 2, 3])].add(values)

    assert "accumulate_in_place" in rules(step, ramp(100_000), np.float32([1, -2, 3, 0]), factor)


def test_a_batched_while_whose_counter_is_the_same_on_each_device():
    def fill(x, count):
        return lax.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, s[1].at[s[0]].set(1.0)), (0, x))[1]

    mesh, lanes = jax.sharding.Mesh(jax.devices("cpu")[:2], ("lanes",)), jax.P("lanes")
    mapped = jax.shard_map(jax.vmap(fill), mesh=mesh, in_specs=lanes, out_specs=lanes)
    assert "mask_the_update" in rules(mapped, ramp(8, 50_000), np.arange(8))


@pytest.mark.parametrize("which", [-1, 1, 5])
def test_a_select_out_of_range_takes_the_nearest_case(which):
    def function(u, which):
        return lax.select_n(which, u.at[0].set(1.0), u, u.at[which].set(2.0))

    assert "mask_the_update" in rules(function, GRID, which)


@pytest.mark.usefixtures("every_legal_rewrite")
def test_elements_that_are_transposed_on_the_way_stay_transposed():
    def function(x):
        out = jnp.zeros((3, 3, 40))
        for i in range(40):
            out = out.at[..., i].set(lax.reshape(x[..., i : i + 1], (3, 3), (1, 0, 2)))
        return out

    assert "writes_to_gather" in rules(function, ramp(3, 3, 40))


def test_a_program_without_rewrites_is_that_of_jax_jit():
    def function(x, i):
        return jnp.where(x > 0, x, 0).at[i].add(1.0)

    args = ramp(1000), ids(1000, 500)
    assert cj.jit(function).lower(*args).as_text() == jax.jit(function).lower(*args).as_text()


@pytest.mark.parametrize("case", ["stencil loop", "swap", "interleaving", "guarded write"])
def test_fences_are_safe_with_donation(case):
    _, function, first, *rest = FIRES[case]
    assert_same(cj.jit(function, donate_argnums=0)(jnp.array(first), *rest), jax.jit(function)(first, *rest))


def test_a_donated_operand_is_updated_in_place():
    def function(x, v):
        return x.at[:500].add(v)

    args = ramp(1000, 1000), ramp(500, 1000)
    assert not has_scatter(cj.jit(function).lower(*args))
    assert has_scatter(cj.jit(function, donate_argnums=0).lower(*args))


@pytest.mark.parametrize("outer", [jax.jit, jax.vmap, lambda f: jax.grad(lambda x: f(x).sum())])
def test_constant_indices_are_seen_under_a_transformation(outer):
    shuffle = cj.jit(lambda x: jnp.zeros_like(x).at[..., ORDER].set(x, unique_indices=True) * x)
    assert not has_scatter(jax.jit(outer(shuffle)).lower(ramp(2, 100_000)))


def test_sharding_adds_no_collectives():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], ("rows",))
    u = jax.device_put(GRID, jax.NamedSharding(mesh, jax.P("rows")))
    ours, theirs = (jit(smooth).lower(u).compile() for jit in (cj.jit, jax.jit))
    for collective in ("all-gather", "all-reduce", "all-to-all", "collective-permute"):
        assert ours.as_text().count(f" {collective}(") <= theirs.as_text().count(f" {collective}(")
    assert_same(ours(u), theirs(u))
    assert ours(u).sharding == theirs(u).sharding


@pytest.mark.parametrize("mode", ["auto", "simple", "all"])
def test_symbolic_shapes_pass_through(mode):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n + 3, 300"), np.float32)
    exported = jax.export.export(cj.jit(smooth, scatter=mode))(spec)
    assert_same(exported.call(GRID), jax.jit(smooth)(GRID))


def test_simple_mode_expands_only_single_windows():
    assert rules(lambda x, i: x.at[i].add(1.0), ramp(5), 9, scatter="simple") == {
        "scatter_to_dynamic_update_slice"
    }
    assert rules(lambda x, i: x.at[i].add(1.0), ramp(5), ids(5, 2), scatter="simple") == set()


def test_all_mode_reaches_scatters_that_lowering_makes():
    matrix = RNG.normal(size=(4, 4)).astype(np.float32)
    assert has_scatter(jax.jit(lax.linalg.lu).lower(matrix))
    lowered = cj.jit(lax.linalg.lu, scatter="all").lower(matrix)
    assert not has_scatter(lowered)
    assert_same(lowered.compile()(matrix), jax.jit(lax.linalg.lu)(matrix))


def test_all_mode_moves_random_keys():
    keys = jax.random.split(jax.random.key(0), 4)

    def function(keys, i):
        return jax.random.key_data(keys.at[i].set(keys[0]))

    assert rules(function, keys, np.array([1, 9, 3]), scatter="all") == {"scatter_to_loop"}


def test_a_nested_function_keeps_its_own_mode():
    inner = cj.jit(smooth, scatter="off")
    assert has_scatter(cj.jit(lambda u: inner(u) + 1).lower(GRID))
    assert not has_scatter(cj.jit(lambda u: inner(u) + 1, scatter="all").lower(GRID))
    assert rules(cj.rewrite_scatters(smooth, "simple"), GRID) == {"scatter_to_dynamic_update_slice"}


def test_64_bit_programs_can_be_lowered_after_the_block():
    with jax.enable_x64():
        u = jnp.asarray(GRID, jnp.float64)
        traced, expected = cj.jit(smooth).trace(u), jax.jit(smooth)(u)
    lowered = traced.lower()
    with jax.enable_x64():
        assert_same(lowered.compile()(u), expected)


def test_explain_names_the_line_and_the_reason():
    def function(u, i):
        u = smooth(u)
        return u.at[i].add(1.0)

    report = cj.explain(function, GRID, ids(300, 200))
    assert report.rewrites[0].source == f"{__file__}:{smooth.__code__.co_firstlineno + 1}"
    (skipped,) = report.skipped
    assert skipped.source == f"{__file__}:{function.__code__.co_firstlineno + 2}"
    assert "would run at about" in skipped.reason


@pytest.mark.parametrize("declares_its_type", [True, False])
def test_an_update_within_a_primitive_of_another_library(declares_its_type):
    primitive = Primitive("smooth")
    primitive.def_abstract_eval(lambda u: u)
    # A function with another type than the declared one is left for JAX to refuse.
    definition = smooth if declares_its_type else lambda u: smooth(u)[1:]
    mlir.register_lowering(primitive, mlir.lower_fun(definition, multiple_results=False))
    if declares_its_type:
        assert "stencil_by_rows" in rules(lambda u: primitive.bind(u) + 1, GRID)
        assert not has_scatter(cj.jit(lambda u: primitive.bind(u)).lower(GRID))
    else:
        assert not cj.explain(lambda u: primitive.bind(u), GRID).rewrites


@pytest.mark.parametrize("mode", ["auto", "simple", "all"])
def test_a_numpy_argument_under_an_explicit_mesh(mode):
    def function(x):
        x = lax.fori_loop(0, 300, lambda i, x: x.at[i, i % 7].add(x[i - 1, 3]), x)
        return lax.scan(lambda u, _: (smooth(u), u[0]), x, length=9)

    with jax.set_mesh(jax.make_mesh((1,), ("a",), devices=jax.devices("cpu"))):
        assert rules(function, ramp(512, 512), scatter=mode)


def test_a_primitive_that_this_platform_never_lowers():
    def refuse(u):
        raise NotImplementedError("for TPUs only")

    for_tpus, doubled = Primitive("for_tpus"), Primitive("doubled")
    for primitive, definition in ((for_tpus, refuse), (doubled, lambda u: [2 * u])):
        primitive.def_abstract_eval(lambda u: u)
        mlir.register_lowering(primitive, mlir.lower_fun(definition))
    assert rules(lambda u: smooth(lax.platform_dependent(u, tpu=for_tpus.bind, default=doubled.bind)), GRID)


@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="XLA vectorises it")
@pytest.mark.parametrize("method", ["max", "min"])
def test_extremes_by_their_bits(method):
    kinds = np.float32([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1e-40, -1e-40, 2e-40, 1, -1])
    old, new = (np.tile(grid.reshape(-1, 1), (40, 8)) for grid in np.meshgrid(kinds, kinds))
    largest = cj.jit(lambda x, i, v: x.at[i].max(v))(old, np.arange(len(old)), new)
    assert not np.signbit(largest[np.isnan(largest)]).any()
    assert "compare_bits" in rules(lambda x, i, v: getattr(x.at[i], method)(v), old, np.arange(len(old)), new)


@pytest.mark.parametrize("dtype", [np.complex64, jnp.bfloat16])
def test_other_floats_are_interleaved_by_a_select_but_not_padded(dtype):
    def interleave(x):
        return jnp.zeros((512, 1024), x.dtype).at[:, ::2].set(x).at[:, 1::2].set(x[::-1])

    def relax(x):
        return x.at[1:-1, 1:-1].set(jnp.where(x[2:, 2:] == 0, x[:-2, 1:-1], x[1:-1, :-2]))

    assert "writes_to_select" in rules(interleave, ramp(512, 512, dtype=dtype))
    assert "writes_to_select" not in rules(relax, ramp(512, 512, dtype=dtype))


def test_a_constant_divisor_on_a_fixed_graph_rounds_as_before():
    rng = np.random.default_rng(0)
    targets, sources = np.repeat(np.arange(20_000), 3), rng.integers(0, 20_000, 60_000)
    weights = rng.integers(6, 8, 60_000).astype(np.float32)
    assert "pull_values" not in rules(lambda x: x.at[targets].max(x[sources] / weights), ramp(20_000))


@pytest.mark.parametrize("shape", [(598, 598), (598,), (598, 1)])
def test_a_constant_divisor_in_a_stencil_rounds_as_before(shape):
    widths = np.random.default_rng(0).integers(3, 99, shape).astype(np.float32)

    def step(u):
        return u.at[1:-1, 1:-1].set(jnp.maximum(u[2:, 1:-1], u[1:-1, :-2]) / widths)

    assert_same(cj.jit(step)(u := ramp(600, 600)), jax.jit(step)(u))
