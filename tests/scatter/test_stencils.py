"""Stencils that are computed row by row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_clusterjit as cj
from jax_clusterjit._passes.scatter import cost
from tests.scatter.generate import pick
from tests.scatter.support import assert_same, awkward, ramp, rules
from tests.seeds import seeds


@pytest.fixture
def any_grid(monkeypatch, every_legal_rewrite):
    monkeypatch.setattr(cost.stencils, "_MIN_ELEMENTS", 2)
    monkeypatch.setattr(cost.stencils, "_MIN_ROWS", 2)
    monkeypatch.setattr(cost.stencils, "_ROW_LENGTHS", range(1, 1 << 16))
    monkeypatch.setattr(cost.stencils, "_MIN_TILED", 1)
    monkeypatch.setattr(cost.stencils, "_tile_length", lambda size: {4: 2, 6: 2, 12: 4, 15: 3}.get(size))


def window(rng, shape, sizes, steps):
    starts = [rng.integers(n - (size - 1) * step) for n, size, step in zip(shape, sizes, steps, strict=True)]
    return tuple(
        slice(start, start + (size - 1) * step + 1, step)
        for start, size, step in zip(starts, sizes, steps, strict=True)
    )


def stencil(rng, dtypes=(np.float32, np.float32, np.int32, np.uint8)):
    """A few steps of writes, pads, rolls and joins of shifted windows, with exact arithmetic."""
    shape = tuple(map(int, rng.integers(3, 8, rng.integers(4))))
    shape += (pick(rng, [3, 4, 5, 6, 7, 12, 15] if shape else [12, 15]),)
    dtype, seed = pick(rng, dtypes), rng.integers(1 << 30)

    def values(rng, arrays, sizes, steps):
        def term():
            array = pick(rng, arrays)
            own = [1 if rng.random() < 0.15 else size for size in sizes]
            cut = array[window(rng, array.shape, own, steps if rng.random() < 0.8 else [1] * len(own))]
            return cut[0] if own[0] == 1 and rng.random() < 0.5 else cut

        result = term()
        for _ in range(rng.integers(3)):
            result = pick(rng, [jnp.add, jnp.subtract, lambda a, b: jnp.where(a < b, b, a)])(result, term())
        return jnp.broadcast_to(result, sizes)

    def step(rng, x, arrays):
        kind, axis = rng.integers(7), int(rng.integers(len(shape)))
        steps = [1 if rng.random() < 0.85 else 2 for _ in shape]
        sizes = [
            1 if rng.random() < 0.1 else (n - 1 - rng.integers(3)) // step + 1
            for n, step in zip(shape, steps, strict=True)
        ]
        sizes[0] -= tuple(sizes) == shape  # On JAX 0.11, a whole write under shard_map crashes XLA.
        box, ones = window(rng, shape, sizes, steps), [1] * len(shape)
        if kind < 3:
            return getattr(x.at[box], ["set", "set", "add"][kind])(values(rng, arrays, sizes, steps))
        if kind == 3:
            return jnp.roll(x, rng.integers(-2, 3, len(shape)), range(len(shape))) - pick(rng, arrays[1:])
        if kind == 4:
            mode = pick(rng, ["constant", "wrap", "edge", "reflect"])
            return values(rng, [jnp.pad(x, rng.integers(3, size=(len(shape), 2)), mode)], shape, ones)
        if kind == 5:
            config = [(s.start, n - s.stop, s.step - 1) for s, n in zip(box, shape, strict=True)]
            return x + lax.pad(values(rng, arrays, sizes, steps), x.ravel()[1], config)
        cut = int(rng.integers(1, shape[axis]))
        extents = [(*shape[:axis], size, *shape[axis + 1 :]) for size in (cut, shape[axis] - cut)]
        return jnp.concatenate([values(rng, arrays, sizes, ones) for sizes in extents], axis)

    def function(x, wider):
        rng, arrays = np.random.default_rng(seed), [wider, x]
        for _ in range(rng.integers(1, 5)):
            arrays.append(x := step(rng, x, arrays))
        return x, pick(rng, arrays) if rng.random() < 0.3 else None

    shapes = shape, tuple(size + int(rng.integers(2)) for size in shape)
    return function, lambda *lanes: [awkward(rng, lanes + one, dtype) for one in shapes]


def plain(function, inputs):
    return function, inputs()


def under_vmap(function, inputs):
    return jax.vmap(function, (0, None)), (inputs(3)[0], inputs()[1])


def in_scan(function, inputs):
    return lambda x, y: lax.scan(lambda x, _: function(x, y), x, length=5), inputs()


def in_shard_map(function, inputs):
    mesh = Mesh(jax.devices("cpu")[:2], ("lanes",))
    mapped, args = jax.vmap(function, (None, 0)), (inputs()[0], inputs(4)[1])
    return jax.shard_map(mapped, mesh=mesh, in_specs=(P(), P("lanes")), out_specs=P("lanes")), args


@pytest.mark.parametrize("seed", seeds(5))
@pytest.mark.parametrize("nest", [plain, under_vmap, in_scan, in_shard_map])
def test_generated_stencils(nest, seed, any_grid, monkeypatch):
    rng = np.random.default_rng([seed, len(nest.__name__)])
    # Any cut into rows must be right, not just the fastest.
    monkeypatch.setattr(cost.stencils, "_by_rows", lambda *_: cost.stencils._Cost(rng.random(), 0))
    programs = (nest(*stencil(rng)) for _ in range(50))
    function, args = next(
        p for p in programs if "stencil_by_rows" in {r.rule for r in cj.explain(p[0], *p[1]).rewrites}
    )
    expected = jax.jit(function)(*args)
    assert_same(cj.jit(function)(*args), expected, signed_zeros=False)


@pytest.mark.parametrize("seed", seeds(3))
def test_gradients_of_generated_stencils(seed, any_grid):
    function, inputs = stencil(np.random.default_rng(seed), [np.float32])
    args = [ramp(*array.shape) % 5 for array in inputs()]
    gradient = jax.grad(lambda *args: (function(*args)[0] ** 2).sum(), (0, 1))
    assert_same(cj.jit(gradient)(*args), jax.jit(gradient)(*args), signed_zeros=False)


def test_moved_elements_keep_their_bits(any_grid):
    bits = np.random.default_rng(0).choice([0x80000000, 0x7FC00123, 0xFF800000, 0x00000001], (9, 11))
    x = bits.astype(np.uint32).view(np.float32)

    def function(x):
        return x.at[1:-1, 2:].set(jnp.roll(x, (1, -2), (0, 1))[2:, :-2])

    expected = x.copy()
    expected[1:-1, 2:] = np.roll(x, (1, -2), (0, 1))[2:, :-2]
    assert rules(function, x) == {"stencil_by_rows"}
    assert np.asarray(cj.jit(function)(x)).tobytes() == expected.tobytes()


def test_one_array_under_two_names_is_not_overwritten(any_grid):
    def function(x):
        y = x.at[1:, 1:].set(x[:-1, :-1])
        return jnp.roll(jnp.flip(jnp.flip(y)), 1, 1) - y

    assert "stencil_by_rows" in rules(function, ramp(9, 11))


def around(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]


def periodic(u):
    return sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in range(u.ndim))


@pytest.mark.parametrize(
    "step",
    [lambda u: u.at[1:-1, 1:-1].set(around(u)), lambda u: around(jnp.pad(u, 1, "wrap")), periodic],
    ids=["write", "pad", "roll"],
)
def test_a_loop_of_stencils_needs_one_more_buffer(step):
    def loop(u):
        return lax.fori_loop(0, 4, lambda _, u: step(u), u)

    u = ramp(400, 400)
    assert rules(loop, u) == {"stencil_by_rows", "double_buffer"}
    assert cj.jit(loop).lower(u).compile().memory_analysis().temp_size_in_bytes < 2.1 * u.nbytes


@pytest.mark.parametrize(
    "function",
    [
        lambda u: jnp.pad(u, 3),
        lambda u: u.at[0].set(u[1]),
        lambda u: u.at[:150].set(0.0),
        lambda u: periodic(u[:40, :40]),
        lambda u: periodic(u.astype(jnp.complex64)),
        lambda u: jnp.concatenate([u, 2 * u], 1),
        lambda u: periodic(jnp.tile(u, (3, 3))[::-1][:200, :200]),
    ],
    ids=["lone pad", "one row", "slab", "small", "complex", "join", "corner of a flip"],
)
def test_what_is_as_fast_already_is_left_alone(function):
    assert "stencil_by_rows" not in rules(function, ramp(400, 400))


@pytest.mark.parametrize("shape", [(240_000,), (50, 50, 50), (200, 200, 15)])
def test_long_and_short_rows(shape):
    def function(u):
        inner = (slice(1, -1),) * u.ndim
        return u.at[inner].add(periodic(u)[inner]).at[0].set(-0.0)

    assert "stencil_by_rows" in rules(function, ramp(*shape))


def test_a_whole_write_under_a_flip_compiles():
    def function(u):
        inner = u.at[1:-1, 1:-1].set(around(u))
        return jnp.flip(jnp.zeros_like(u).at[: len(u)].set(inner), 1)

    u = jnp.asarray(ramp(400, 400))
    assert_same(cj.jit(function)(u), function(u))  # On JAX 0.10, jax.jit aborts.


def test_steps_that_differ_in_one_detail_share_no_loop(any_grid):
    def step(u, v, box=np.s_[1:-1, 1:-1], shift=np.s_[2:10, 1:11], kind="add", power=2):
        return getattr(u.at[box], kind)(v[shift] ** power - v[:8, 1:11])

    changes = [{}, {"box": np.s_[2:, 1:-1]}, {"shift": np.s_[2:10, :10]}, {"kind": "max"}, {"power": 3}, {}]

    def function(u, v, wider):
        return [step(u, v, **change) for change in changes], step(v, u), step(u, u), step(u, wider)

    assert "stencil_by_rows" in rules(function, ramp(10, 12) % 7, ramp(10, 12) % 5, ramp(11, 12) % 9)


def test_on_an_explicit_mesh_of_one_device(any_grid):
    with jax.set_mesh(Mesh(jax.devices("cpu")[:1], ("x",), axis_types=(jax.sharding.AxisType.Explicit,))):
        assert "stencil_by_rows" in rules(lambda u: u.at[1:-1, 1:-1].set(around(u)), jnp.asarray(ramp(9, 11)))


def test_the_writes_of_one_colour_share_a_loop():
    def function(u):
        for i, j in ((1, 1), (2, 2), (1, 2), (2, 1)):
            u = u.at[i:-1:2, j:-1:2].set(u[i - 1 : -2 : 2, j:-1:2] / 4 + u[i:-1:2, j + 1 :: 2] / 2)
        return u

    u = ramp(400, 400)
    assert rules(function, u) == {"stencil_by_rows"}
    assert cj.jit(function).lower(u).compile().memory_analysis().temp_size_in_bytes < 1.1 * u.nbytes


def test_constant_points_under_two_vmaps_need_no_buffer():
    rows, columns = np.tril_indices(12)
    function = jax.vmap(
        jax.vmap(lambda v: jnp.zeros((12, 12)).at[rows, columns].set(v).at[columns, rows].set(v))
    )
    v = ramp(4, 700, len(rows))
    assert rules(function, v) == {"writes_to_select"}
    assert cj.jit(function).lower(v).compile().memory_analysis().temp_size_in_bytes < v.nbytes / 10


def test_the_gradient_of_a_strided_write_is_a_stencil():
    gradient = jax.grad(lambda u: (u.at[1:-1:2, 2:-1:3].set(u[2::2, 1:-2:3]) ** 2).sum())
    assert "stencil_by_rows" in rules(gradient, ramp(400, 400))
    assert "slice_sizes = array<i64: 1, 1>" not in cj.jit(gradient).lower(ramp(400, 400)).as_text()


@pytest.mark.parametrize("rows", [[1, 4, 7], [7, 4, 1], [3, 6, 9], [2, 2, 2]])
def test_only_a_gather_that_is_a_slice_becomes_one(rows, any_grid):
    def function(u):
        return periodic(u), u.at[np.array(rows)].get(mode="fill"), u[:, np.array(rows)]

    assert "stencil_by_rows" in rules(function, ramp(9, 11))
