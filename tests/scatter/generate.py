"""Seeded random programs of indexed updates."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.scatter.support import awkward

DTYPES = [np.float32, np.float32, np.float32, np.int32, np.int8, np.uint8, np.bool_, jnp.bfloat16, np.float16]
MODES = [None, "drop", "clip", "promise_in_bounds"]
SCATTERS = [lax.scatter, lax.scatter_add, lax.scatter_sub, lax.scatter_mul, lax.scatter_min, lax.scatter_max]


def pick(rng, options):
    return options[rng.integers(len(options))]


def raw_scatter(rng):
    """Any scatter that ``lax`` can express: the function, its operand, indices and updates."""
    dtype, rank = pick(rng, [*DTYPES, np.complex64]), rng.integers(1, 4)  # XLA fails on some scalars.
    shape = [int(size) for size in rng.integers(1, 5, rank)]
    roles = [pick(rng, ["window", "window", "inserted", "lane"]) for _ in shape]
    lanes = [axis for axis, role in enumerate(roles) if role == "lane"]
    indexed = [int(a) for a in rng.permutation(rank) if a not in lanes and rng.random() < 0.8]
    # XLA miscompiles several windows whose index vectors are empty.
    batch = [*lanes, *[None] * rng.integers(0, 3 if indexed else 1)]
    batch = [batch[position] for position in rng.permutation(len(batch))]
    batch_shape = [
        pick(rng, [1, 1, 2, 3, 3, 0][: 5 + (rng.random() < 0.2)]) if a is None else shape[a] for a in batch
    ]
    window = [
        pick(rng, [1, size, int(rng.integers(1, size + 1))])
        for size, r in zip(shape, roles, strict=True)
        if r == "window"
    ]
    window_dims = sorted(map(int, rng.choice(len(batch) + len(window), len(window), replace=False)))
    sizes = iter(window), iter(batch_shape)
    update_shape = [next(sizes[axis not in window_dims]) for axis in range(len(batch) + len(window))]
    dnums = lax.ScatterDimensionNumbers(
        tuple(window_dims),
        tuple(axis for axis, role in enumerate(roles) if role == "inserted"),
        tuple(indexed),
        tuple(lanes),
        tuple(batch.index(axis) for axis in lanes),
    )
    indices = rng.integers(-1, pick(rng, [2, 5]), (*batch_shape, len(indexed)))
    indices = indices.astype(pick(rng, [np.int32, np.int32, np.int8, np.uint8, np.uint32]))
    mode = pick(rng, MODES[1:])
    usable = {np.bool_: [0, 4, 5], np.complex64: [0, 1, 2]}.get(dtype, range(6))
    scatter = SCATTERS[pick(rng, usable)]

    def apply(operand, indices, updates):
        return lax.scatter_apply(
            operand, indices, lambda x: x + x, dnums, update_shape=updates.shape, mode=mode
        )

    def combine(operand, indices, updates):
        return scatter(operand, indices, updates, dnums, mode=mode)

    function = apply if dtype is not np.bool_ and rng.random() < 0.1 else combine
    return function, awkward(rng, shape, dtype), indices, awkward(rng, update_shape, dtype)


def _static_index(rng, size):
    start, stop = sorted(rng.integers(0, size + 1, 2))
    choices = [
        slice(None),
        slice(None),
        int(rng.integers(-size, size)),
        slice(start, stop),
        slice(1, -1),
        slice(int(rng.integers(0, 2)), None, int(rng.integers(2, 4))),
        slice(None, None, -int(rng.integers(1, 3))),
        rng.permutation(size + 1)[: rng.integers(1, size + 1)] - rng.integers(0, 2),
    ]
    return pick(rng, choices)


def slab_chain(rng):
    """A function of an array and a pool of values, which writes slabs along one axis in any order."""
    shape = tuple(int(size) for size in rng.integers(3, 8, rng.integers(1, 4)))
    axis, methods = int(rng.integers(len(shape))), ["set", "add", "mul"][: pick(rng, [1, 3, 3])]
    cuts = sorted({0, shape[axis], *map(int, rng.integers(1, shape[axis], 4))})
    spans = [pick(rng, [slice(low, high), low]) for low, high in itertools.pairwise(cuts)]
    chosen = rng.choice(len(spans), rng.integers(2, len(spans) + 1), replace=rng.random() < 0.2)
    steps = [((*[slice(None)] * axis, spans[n]), pick(rng, methods), rng.integers(3)) for n in chosen]

    def function(x, pool):
        new = x
        for index, method, source in steps:
            values = [pool[index], jnp.flip(x[index]), new[index]][source]
            new = getattr(new.at[index], method)(values)
        return new

    return function, (awkward(rng, shape), awkward(rng, shape))


def update_chain(rng, differentiable=False):
    """A function of an array, a pool of values and some indices, which makes a series of updates."""
    dtype = np.float32 if differentiable else pick(rng, DTYPES)
    shape = tuple(int(size) for size in rng.integers(2, 7, rng.integers(1, 4)))
    methods = ["set", "set", "set", "max" if dtype is np.bool_ else "add"]
    methods += [] if differentiable or dtype is np.bool_ else ["mul", "min", "subtract"]
    seed, length, start = (
        rng.integers(1 << 30),
        rng.integers(1, 6),
        pick(rng, ["operand", "operand", "zeros"]),
    )

    def step(rng, x, older, pool, moving):
        index = [_static_index(rng, size) for size in shape]
        arrays = [axis for axis, part in enumerate(index) if isinstance(part, np.ndarray)]
        for axis in arrays[1:]:
            index[axis] = rng.integers(0, shape[axis], len(index[arrays[0]]))
        if rng.random() < 0.3 and not arrays:
            index[rng.integers(len(shape))] = pick(rng, [moving[0], moving[1], moving[:2]])
        if all(
            isinstance(part, slice) and part.indices(n) == (0, n, 1)
            for part, n in zip(index, shape, strict=True)
        ):
            index[0] = 0  # Under shard_map, an empty index array crashes the XLA of JAX 0.11.
        index = tuple(index)
        sizes = jax.eval_shape(lambda x: x.at[index].get(mode="clip"), x).shape
        count = int(np.prod(sizes))
        values = pick(
            rng,
            [
                lambda: pool[rng.integers(50)],
                lambda: pool[50 : 50 + count].reshape(sizes),
                lambda: x.at[index].get(mode="clip"),
                lambda: jnp.maximum(x.at[index].get(mode="clip"), jnp.flip(x).at[index].get(mode="clip")),
                lambda: jnp.minimum(*[jnp.maximum(x.at[index].get(mode="clip"), pool[0])] * 2),
                lambda: jnp.flip(older.at[index].get(mode="clip")),
                lambda: x[tuple(int(rng.integers(size)) for size in shape)],
            ],
        )()
        return getattr(x.at[index], pick(rng, methods))(values, mode=pick(rng, MODES[:3]))

    def function(x, pool, moving):
        rng = np.random.default_rng(seed)
        history = [x, x if start == "operand" else jnp.zeros_like(x)]
        for _ in range(length):
            new = step(rng, history[-1], pick(rng, history), pool, moving)
            if rng.random() < 0.25:
                other = step(rng, history[-1], x, pool, moving) if rng.random() < 0.3 else history[-1]
                new = pick(rng, [jnp.where, lambda p, a, b: lax.cond(p, lambda: a, lambda: b)])(
                    moving[2] > 1, new, other
                )
            history.append(new)
        return history[-1]

    def inputs(*lanes):
        fill = (
            (lambda s: rng.integers(-3, 4, s).astype(dtype))
            if differentiable
            else lambda s: awkward(rng, s, dtype)
        )
        return fill((*lanes, *shape)), fill((*lanes, 300)), rng.integers(-2, 7, (*lanes, 3)).astype(np.int32)

    return function, inputs


def repeated_points(rng):
    """A function that combines values into constant places, some of them several times or out of bounds."""
    shape, dtype = tuple(int(size) for size in rng.integers(2, 5, rng.integers(1, 4))), pick(rng, DTYPES[:6])
    batch, mode = tuple(rng.integers(2, 4, rng.integers(1, 3))), pick(rng, MODES[:3])
    index = [pick(rng, [slice(None), slice(1, None), rng.integers(-1, size + 1, batch)]) for size in shape]
    axis = rng.integers(len(shape))
    index[axis] = rng.integers(-1, shape[axis] + 1, batch)
    method = pick(rng, ["add", "add", "subtract", "mul", "min", "max"])
    values = jax.eval_shape(lambda: jnp.zeros(shape).at[tuple(index)].get(mode="clip"))

    def function(x, values):
        return getattr(x.at[tuple(index)], method)(values, mode=mode)

    return function, (awkward(rng, shape, dtype), awkward(rng, values.shape, dtype))


def rank_one_updates(rng):
    """A loop that combines all of a matrix with one of its rows and one of its columns."""
    combine, writes_row = pick(rng, [jnp.minimum, jnp.maximum, jnp.subtract]), rng.random() < 0.5

    def step(k, x):
        new = combine(x, x[:, k, None] + x[k])
        return new.at[k + 1].set(x[k]) if writes_row else new

    matrix = awkward(rng, rng.integers(4, 9, 2), pick(rng, DTYPES[:5]))
    return lambda x, trips: lax.fori_loop(0, trips if writes_row else 3, step, x), (matrix, 3)


def short_contraction(rng):
    """An update, and then a sum or a product along any axes, perhaps on several devices."""
    sizes = dict(zip("abcde", map(int, rng.integers(1, 4, 5)), strict=True))
    left, right = ("".join(rng.permutation(list(sizes))[: rng.integers(1, 5)]) for _ in range(2))
    shared = [name for name in left if name in right]
    roles = [[name for name in shared if name < "d"], [name for name in shared if name >= "d"]]
    dnums = [tuple(tuple(map(side.index, names)) for side in (left, right)) for names in roles]
    axes = tuple(map(int, rng.permutation(len(left))[: rng.integers(1, len(left) + 1)]))
    is_sum = rng.random() < 0.4

    def function(x, y):
        x = x.at[0].add(1.0)
        return x.sum(axes) if is_sum else lax.dot_general(x, y, dnums)

    x, y = (awkward(rng, [2, *map(sizes.get, names)]) for names in (left, right))
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("lanes",))
    batched = jax.vmap(function, (0, None))
    mapped = jax.shard_map(batched, mesh=mesh, in_specs=(jax.P("lanes"), jax.P()), out_specs=jax.P("lanes"))
    return pick(rng, [(function, (x[0], y[0])), (mapped, (x, y[0]))])
