"""Loops of small steps as one kernel. One that held the wrong operation would not compile."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jax_clusterjit as cj
from jax_clusterjit import _compat
from tests.scatter.support import assert_same, ramp, rules

pytestmark = pytest.mark.skipif(not _compat.SPLITS_SMALL_LOOPS, reason="XLA compiles small loops whole")
ROWS = ramp(200, 200) % 5


def stacked(step):
    return lambda x, rows: lax.scan(lambda x, row: (step(x, row),) * 2, x, rows)


def small_steps(row):
    return lax.fori_loop(0, 50, lambda i, row: jnp.maximum(row, row[i]), row)


def foreign(name, definition):
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda x, *_, **__: x)
    mlir.register_lowering(primitive, mlir.lower_fun(definition, multiple_results=False))
    return primitive


inner_p = foreign("inner", lambda x, row: jax.jit(jnp.maximum)(x, row))
foreign_p = foreign("foreign", lambda x, row, start: inner_p.bind(x.at[start:].add(row[start:]), row))
special_p = foreign("special", lambda x, row: x - row)
mlir.register_lowering(special_p, mlir.lower_fun(jnp.add, multiple_results=False), platform="cpu")


def walk(key, x):
    def step(state):
        key, x, path = state
        key, draw = jax.random.split(key)
        return key, x + jax.random.randint(draw, x.shape, 0, 3), path.at[x[0]].set(x)

    return lax.while_loop(lambda state: state[1][0] < 10, step, (key, x, jnp.zeros((20, 200), int)))[1:]


def contract(equation, *shapes):
    def step(x, row):
        left, right = (row[: np.prod(shape)].reshape(shape) for shape in shapes)
        return x + jnp.resize(jnp.einsum(equation, left, right), x.shape)

    return stacked(step), ROWS[0], ROWS


FIRES = {
    "stacking": (stacked(jnp.maximum), ROWS[0], ROWS),
    "random walk": (walk, jax.random.key(0), np.zeros(200, int)),
    "batched while": (jax.vmap(walk), jax.random.split(jax.random.key(0), 2), np.zeros((2, 200), int)),
    "gradient": (jax.grad(lambda *args: stacked(jnp.maximum)(*args)[1].sum(), 1), ROWS[0] + 0.5, ROWS),
    "scatter": (stacked(lambda x, row: x.at[row[:3].astype(int) - 1].add(row[:3])), ROWS[0], ROWS),
    "vector product": contract("ij,j->i", (10, 20), (20,)),
    "no operand": (lambda: stacked(jnp.add)(jnp.ones(200), jnp.ones((200, 200))),),
    "an operand that XLA finds unused": (
        lambda x, y: lax.scan(lambda x, _: (x + 1, jnp.where(True, x, y)), x, length=200),
        *ROWS[:2],
    ),
    "a few large operations among many small": (
        lambda x, rows: lax.scan(lambda x, row: (jnp.maximum(x, small_steps(row)[0]) + 1, None), x, rows)[0],
        ramp(100, 100),
        ROWS,
    ),
    "a primitive of another library": (
        stacked(lambda x, row: foreign_p.bind(x, row, start=3)),
        ROWS[0],
        ROWS,
    ),
    "a branch with one result": (
        stacked(lambda x, row: lax.cond(row[0] > 1, lambda: x + row, lambda: x)),
        ROWS[0],
        ROWS,
    ),
    "short sort": (stacked(lambda x, row: x.at[:20].add(jnp.argsort(x[:20] * row[:20]))), ROWS[0], ROWS),
    "an operand twice": (lambda x: lax.fori_loop(0, 200, lambda i, s: (s[1], s[0] + x), (x, x)), ROWS[0]),
}

HOLDS_BACK = {
    "a loop that XLA compiles whole": (stacked(jnp.maximum), ROWS[0, :4], ROWS[:, :4]),
    "large steps": (stacked(lambda x, row: x + row.sum()), ramp(5000), ramp(20, 5000)),
    "many windows": (stacked(lambda x, row: x.at[row.astype(int)].add(row)), ROWS[0], ROWS),
    "long sort": (stacked(lambda x, row: jnp.sort(x + row)), ROWS[0], ROWS),
    "large product": (stacked(lambda x, row: x + jnp.outer(row, row) @ row), ROWS[0], ROWS),
    "callback": (stacked(lambda x, row: jax.pure_callback(np.add, x, x, row)), ROWS[0], ROWS),
    "rounding that would change": (stacked(lambda x, row: jnp.tan(x + row)), ROWS[0], ROWS),
    "the same within a scatter": (stacked(lambda x, row: (x + row).at[:100].apply(jnp.tan)), ROWS[0], ROWS),
    "a loop with one result": (
        stacked(lambda x, row: lax.while_loop(lambda x: x[0] < row[0], lambda x: x + 1, x)),
        ROWS[0],
        ROWS,
    ),
    "a clamp of booleans": (stacked(lambda x, row: lax.clamp(row, x, ~row[::-1])), ROWS[0] > 1, ROWS > 2),
    "a product that is widened": (
        stacked(lambda x, row: x + lax.dot(*[row.astype(np.int8)] * 2, preferred_element_type=np.float32)),
        ROWS[0],
        ROWS,
    ),
    "a primitive with another rule for this platform": (stacked(special_p.bind), ROWS[0], ROWS),
    "bfloat16": (stacked(jnp.add), ROWS[0].astype(jnp.bfloat16), ROWS.astype(jnp.bfloat16)),
}


@pytest.mark.parametrize("case", FIRES)
def test_fires(case):
    assert "loop_to_kernel" in rules(*FIRES[case])


@pytest.mark.parametrize("case", HOLDS_BACK)
def test_holds_back(case):
    assert "loop_to_kernel" not in rules(*HOLDS_BACK[case])


@pytest.mark.usefixtures("every_legal_rewrite")
@pytest.mark.parametrize(
    "product", [("ji,kj->ik", (12, 9), (10, 12)), ("ibj,jkb->bki", (3, 4, 5), (5, 2, 4))]
)
def test_small_matrix_products_need_no_library(product):
    assert "loop_to_kernel" in rules(*contract(*product))


@pytest.mark.usefixtures("every_legal_rewrite")
def test_a_branch_with_enough_work_for_several_threads():
    def step(i, x):
        return lax.cond(
            x[0, i] > 1, lambda: functools.reduce(lambda y, n: (y * x + n) % 7, range(20), x), lambda: x
        )

    assert "loop_to_kernel" in rules(lambda x: lax.fori_loop(0, 4, step, x), ROWS[:150])


def test_a_tanh_is_computed_before_the_update_that_stores_it():
    def recur(rows):
        return lax.fori_loop(1, 200, lambda i, h: h.at[i].set(jnp.tanh(h[i - 1] + rows[i])), rows)

    lowered = cj.jit(recur).lower(ROWS)
    assert is_one_kernel(lowered.as_text())
    fusions = lowered.compile().as_text().split("\n\n")
    assert not any(" tanh(" in fusion and " dynamic-update-slice(" in fusion for fusion in fusions)
    np.testing.assert_allclose(cj.jit(recur)(ROWS), jax.jit(recur)(ROWS), rtol=1e-6)


def is_one_kernel(program):
    return "xla_cpu_small_call" in program


def test_the_body_of_a_shard_map_is_rewritten_but_a_partitioned_loop_is_not():
    mesh, columns = jax.sharding.Mesh(jax.devices("cpu")[:2], ("columns",)), jax.P(None, "columns")
    rows = jax.device_put(ROWS, jax.NamedSharding(mesh, columns))

    def running_maximum(rows):
        return stacked(jnp.maximum)(rows[0], rows)[1]

    mapped = jax.shard_map(running_maximum, mesh=mesh, in_specs=columns, out_specs=columns)
    assert is_one_kernel(cj.jit(mapped).lower(rows).as_text())
    assert_same(cj.jit(mapped)(rows), jax.jit(mapped)(rows))
    assert not is_one_kernel(cj.jit(running_maximum).lower(rows).as_text())


def test_an_exported_program_does_not_depend_on_this_xla():
    function, *args = FIRES["stacking"]
    assert not is_one_kernel(jax.export.export(cj.jit(function))(*args).mlir_module())


def test_a_donated_buffer_is_still_written_in_place():
    def fill(buffer, rows):
        return lax.fori_loop(0, 200, lambda i, buffer: buffer.at[7 * i].set(rows[i]), buffer)

    lowered = cj.jit(fill, donate_argnums=0).lower(ramp(5000, 200), ROWS)
    assert is_one_kernel(lowered.as_text())
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 10_000
