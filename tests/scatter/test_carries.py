"""Loops that touch a few elements of a large carry, whose trips must not pass over all of it."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_clusterjit as cj
from jax_clusterjit._passes.scatter import cost
from tests.scatter.generate import pick
from tests.scatter.support import assert_same, awkward, ramp, rules
from tests.seeds import seeds


def machine(rng, length, row=()):
    """A random step on two arrays and a register: reads, writes, branches and inner loops."""

    def statement(depth):
        kind = pick(
            rng,
            [
                "read",
                "write",
                "write",
                "swap",
                "points",
                "marks",
                *["cond", "switch", "try", "loop"][: 4 * depth],
            ],
        )
        target, source, (a, b) = *rng.integers(2, size=2), rng.integers(4, size=2)
        method, mode = pick(rng, ["set", "set", "add", "max", "slice"]), pick(rng, ["drop", "drop", "clip"])
        inner = [
            block(depth - 1, pick(rng, [0, 1, 1, 2]))
            for _ in range(3 * (kind in ("cond", "switch", "try", "loop")))
        ]

        def write(x, index, value):
            if method == "slice" and not jnp.ndim(index):
                return lax.dynamic_update_index_in_dim(x, value, index, 0)
            return getattr(x.at[index], method.replace("slice", "set"))(value, mode=mode)

        def run(state, i):
            *arrays, value = state
            x, y, holds = arrays[target], arrays[source], jnp.ravel(value)[0] > 0
            match kind:
                case "read":
                    value = y[i[a]] - value
                case "write":
                    arrays[target] = write(x, i[a], value + y[i[b]])
                case "swap":
                    arrays[target], value = write(x, i[a], value), x[i[b]]
                case "points":
                    arrays[target] = write(x, i, y[i[::-1]])
                case "marks":
                    mask = jnp.arange(length) == i[a] if b % 2 else jnp.zeros(length, bool).at[i].set(True)
                    arrays[target] = jnp.where(mask.reshape(-1, *[1] * len(row)), value, x)
                case "cond":
                    return lax.cond(holds, *inner[:2], state, i)
                case "switch":
                    return lax.switch(i[a] % 3, inner, state, i)
                case "try":
                    tried = write(x, i[a], value)
                    is_better = jnp.ravel(tried[i[b]] - y[i[a]])[0] > 0
                    arrays[target] = (
                        lax.cond(is_better, lambda: tried, lambda: x)
                        if b % 2
                        else jnp.where(is_better, tried, x)
                    )
                case "loop" if a % 2:
                    return lax.fori_loop(0, 2, lambda n, state: inner[0](state, i + n), state)
                case "loop":
                    return lax.fori_loop(0, i[a] % 3, lambda n, state: inner[0](state, i + n), state)
            return (*arrays, value)

        return run

    def block(depth, count):
        statements = [statement(depth) for _ in range(count)]

        def run(state, i):
            for step in statements:
                state = step(state, i)
            return state

        return run

    step = block(2, rng.integers(1, 4))

    def program(x, y, indices):
        return lax.scan(lambda state, i: (new := step(state, i), new[2]), (x, y, x[0]), indices)

    return program


@pytest.mark.parametrize("seed", seeds(8))
@pytest.mark.parametrize("lanes", [(), (3,)])
def test_random_machines(lanes, seed, every_legal_rewrite, monkeypatch):
    monkeypatch.setattr(cost.marks, "_MIN_ELEMENTS", 1)
    rng, row = np.random.default_rng([seed, *lanes]), [(), (2,)][seed % 2]
    program = machine(rng, 9, row)
    args = *(awkward(rng, (*lanes, 9, *row)) for _ in range(2)), rng.integers(-2, 11, (*lanes, 5, 4))
    function = jax.vmap(program) if lanes else program
    assert_same(cj.jit(function)(*args), jax.jit(function)(*args))


@pytest.mark.parametrize("seed", seeds(6))
def test_the_derivative_of_any_set(seed, every_legal_rewrite, monkeypatch):
    monkeypatch.setattr(cost.marks, "_MIN_ELEMENTS", 1)
    rng = np.random.default_rng(seed)
    shape, count = (6, 5, 2)[: rng.integers(2, 4)], pick(rng, [1, 3, 40])
    mode, where = (
        pick(rng, ["drop", "clip"]),
        pick(rng, [lambda i: i, lambda i: (slice(None), i), lambda i: (i, i[::-1])]),
    )

    def step(x, i):
        return x.at[where(i)].set(2 * x[where(i + 1)], mode=mode), None

    def loss(x, indices):
        return (lax.scan(step if seed % 2 else functools.partial(lax.scan, step), x, indices)[0] ** 2).sum()

    args = ramp(*(2,) * (seed % 2), *shape), rng.integers(-2, 8, (2, 3, count))
    function = jax.vmap(jax.grad(loss)) if seed % 2 else jax.grad(loss)
    assert {"select_to_update", "read_back"} <= rules(function, *args)


def layered(rng):
    """A function of some layers, values and indices, which updates one layer and may read it."""
    method, is_read = pick(rng, ["set", "add", "min", "slice"]), rng.random() < 0.5
    index, outer = (
        pick(rng, [lambda i: i[0], lambda i: (slice(None), i[0]), lambda i: (np.arange(4), i)]),
        rng.integers(4),
    )

    def update(layer, v, i):
        if method == "slice":
            return lax.dynamic_update_slice(layer, v.reshape(2, 2), i[:2])
        return getattr(layer.at[index(i)], method)(v).at[i[1], i[2]].add(1)

    def function(x, v, i):
        if outer == 0:
            return lax.scan(
                lambda v, old: (v + is_read * (new := update(old, v, i))[1], new), v, x, reverse=is_read
            )
        place = 1 if outer == 1 else i[3]
        new = update(x[place], v, i)
        if outer == 2:
            return lax.dynamic_update_index_in_dim(x, new, place, 0), new if is_read else None
        return x.at[place].set(new), new if is_read and outer == 1 else None

    return function


@pytest.mark.parametrize("seed", seeds(10))
def test_an_update_of_a_layer(seed, every_legal_rewrite):
    rng = np.random.default_rng(seed)
    function, arrays = layered(rng), (awkward(rng, (3, 4, 4)), awkward(rng, 4))
    assert "write_through_layer" in rules(function, *arrays, np.arange(4))
    ours, theirs = cj.jit(function), jax.jit(function)
    for indices in rng.integers(-5, 6, (20, 4)):
        assert_same(ours(*arrays, indices), theirs(*arrays, indices))


def test_a_layer_that_is_put_elsewhere_or_transposed_is_written_back(every_legal_rewrite):
    def function(x, i):
        moved = x.at[i + 1].set(x[i].at[0].add(1))
        return (
            moved,
            x.at[i].set(lax.reshape(x[i].at[0].add(1), (4, 4), (1, 0))),
            x.at[i].set(new := x[i].at[1].add(1)),
            new,
        )

    def read_by_another_name(x, i):
        new = x[i].at[0].add(1)[None]
        return x.at[i].set(new.squeeze(0)), new

    assert "write_through_layer" not in rules(function, ramp(3, 4, 4), 7)
    assert "write_through_layer" not in rules(read_by_another_name, ramp(3, 4, 4), 7)


LENGTH = 50_021


def swap_or_add(x, i):
    return lax.cond(x[i] > 9, lambda: x.at[i + 1].add(x[i]), lambda: x.at[i - 1].set(0.0)), None


def interpret(x, i):
    return lax.switch(
        i % 3, [lambda: (x, x[i]), lambda: (x.at[i].set(1.0), 0.0), lambda: (x.at[i].add(1.0), 1.0)]
    )


def propose(x, i):
    new = x.at[i].add(1.0)
    return lax.cond(new[i] * new[i + 1] < x[i] * x[i - 1], lambda: new, lambda: x), None


def read_then_loop(x, i):
    return lax.fori_loop(0, 3, lambda n, x: x.at[i + n].add(1.0), x), x[i]


def compare(x, i):
    return jnp.where(jnp.arange(LENGTH) == i, x[i + 1], x), None


def set_points(x, i):
    return x.at[i + jnp.arange(4) // 2].set(2 * x[i + jnp.arange(4)]), None


def keep_largest(x, i):
    return x.at[i].max(x[i + 1]), None


@pytest.mark.parametrize(
    "step, differentiate",
    [
        *((step, False) for step in (swap_or_add, interpret, propose, read_then_loop, compare)),
        *((step, True) for step in (set_points, keep_largest)),
    ],
)
def test_no_trip_passes_over_the_carry(step, differentiate):
    def run(x, indices):
        return lax.scan(step, x, indices)

    function = jax.grad(lambda *args: (run(*args)[0] ** 2).sum()) if differentiate else run
    args = ramp(LENGTH), np.arange(0, 600, 3)
    compiled = cj.jit(function).lower(*args).compile()
    assert_same(compiled(*args), jax.jit(function)(*args))
    loops = compiled.as_text().split("ENTRY")[0]
    kernels = re.findall(rf"%(\S+) = \w+\[[\d,]*{LENGTH}\]\S* (?:copy|fusion)\(", loops)
    assert not [name for name in kernels if not re.search("update.slice|scatter", name)]
    assert compiled.memory_analysis().temp_size_in_bytes < 12 * LENGTH


def test_a_row_that_is_made_of_itself_is_not_copied_out():
    def scale(x):
        return lax.fori_loop(0, len(x), lambda i, x: x.at[i].set(2 * x[i]), x)

    assert "scatter_to_slice" in rules(scale, x := ramp(50, 2000))
    assert cj.jit(scale).lower(x).compile().memory_analysis().temp_size_in_bytes < x[0].nbytes


def test_a_time_level_is_computed_before_it_is_written():
    def evolve(u):
        return lax.fori_loop(0, 5, lambda t, u: u.at[t + 1, 1:-1].set(u[t, 2:] + u[t, :-2] - u[t, 1:-1]), u)

    assert "hold_values" in rules(evolve, ramp(6, 5000))


def test_the_read_that_decides_a_reset_comes_first():
    def count(x, i):
        x = x.at[i].add(1.0)
        return jnp.where(x[i] > 200, 0.0, x), None

    assert "hold_reads" in rules(lambda x, indices: lax.scan(count, x, indices), ramp(LENGTH), np.arange(300))


def test_a_choice_that_differs_between_devices():
    def run(x, limit):
        def step(x, i):
            new = x.at[i].add(1.0)
            return lax.cond(new[i + 1] < limit[0], lambda: new, lambda: x), None

        return lax.scan(step, x, jnp.arange(20))[0][None] + limit

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("d",))
    function = jax.shard_map(run, mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d"))
    args = ramp(LENGTH), np.float32([5, 10])
    assert_same(cj.jit(function)(*args), jax.jit(function)(*args))
