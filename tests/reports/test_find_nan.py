import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_clusterjit as cj
from tests.interpreter.oracle import no_compilation, normal
from tests.reports.lines import line_of

X = np.float32([4, -1, 9, -16])


def test_no_nan_and_masked_nans_give_none():
    assert cj.find_nan(jnp.sqrt, abs(X)) is None
    assert (
        cj.find_nan(lambda x: (jnp.where(x > 0, jnp.log(x), 0), jnp.nansum(x**0.5), jnp.sqrt(x)[::2]), X)
        is None
    )
    assert cj.find_nan(lambda x: (1 / (x - 4), jnp.sqrt(x).argmax(), jax.random.key(0)), X) is None


def test_the_report():
    def fun(x):
        harmless = jnp.where(x > 0, jnp.log(x), 0)
        with cj.scope("<roots>"):
            roots = jnp.sqrt(x + 2)  # birth
        return {"fine": harmless, "loss": (harmless + roots)[::-1]}

    with no_compilation():
        origin = cj.find_nan(cj.jit(fun), X)
    assert (origin.primitive, origin.source, origin.scope) == ("sqrt", line_of(fun, "birth"), "<roots>")
    assert (origin.operands, origin.index, origin.iteration) == ([-14], (3,), None)
    assert "result['loss'][0]" in str(origin) and "roots = jnp.sqrt(x + 2)" in str(origin)
    assert "&lt;roots&gt;" in origin._repr_html_()


# Each takes a matrix with an early NaN at [0, 0] and a later one at [2, 2], and keeps only the later.
ROUTES = {
    "transpose": lambda m: m.T[1:],
    "sum": lambda m: m.sum(0)[2],
    "product": lambda m: (m @ jnp.ones((3, 2)))[2],
    "product from the right": lambda m: jnp.einsum("ij,kj->ik", jnp.ones((2, 3)), m)[:, 1:],
    "cumsum": lambda m: m.cumsum(1)[2],
    "gather": lambda m: m[jnp.array([2, 1])],
    "overwritten": lambda m: m.at[0].set(1.0),
    "segment sum": lambda m: jnp.zeros((2, 3)).at[jnp.array([0, 1, 1])].add(m)[1],
    "sort": lambda m: m.sort(1)[2],
    "window": lambda m: lax.reduce_window(m, -jnp.inf, lax.max, (2, 2), (1, 1), "VALID")[1, 1],
    "convolution": lambda m: jax.scipy.signal.convolve2d(m, jnp.ones((2, 2)), "valid")[1, 1],
    "fft": lambda m: jnp.fft.fft(m)[2],
    "narrow": lambda m: m.astype(jnp.bfloat16)[2] * 2,
    "scan": lambda m: lax.scan(lambda c, row: (row, c + row), m[1], m)[1][2, 2],
    "branch": lambda m: lax.cond(m[1, 1] > 0, lambda: m[2], lambda: m[0]),
    "batched loop": lambda m: jax.vmap(lambda r, n: lax.fori_loop(0, n, lambda _, c: c * 2, r))(
        m, jnp.arange(3)
    )[2],
    "barrier": lambda m: lax.optimization_barrier(m)[2],
}


@pytest.mark.parametrize("route", ROUTES)
def test_only_the_nan_that_reaches_the_result_counts(route):
    def fun(early, late):
        return ROUTES[route](jnp.log(early) + jnp.sqrt(late))

    early, late = np.full((2, 3, 3), 2, np.float32)
    early[0, 0], late[2, 2] = -1, -7
    origin = cj.find_nan(fun, early, late)
    assert (origin.primitive, origin.index, origin.operands) == ("sqrt", (2, 2), [-7])


def test_the_element_is_the_one_that_got_through():
    origin = cj.find_nan(lambda x: jnp.sqrt(x)[2:].sum(), X)
    assert (origin.index, origin.operands) == ((3,), [-16])


def test_iterations_of_nested_loops():
    def fun(x):
        def inner(state):
            return state[0] + 1, jnp.sqrt(state[1] - 1) ** 2  # birth

        return lax.fori_loop(0, 5, lambda _, x: lax.while_loop(lambda s: s[0] < 4, inner, (0, x))[1], x)

    origin = cj.find_nan(fun, 9.5)
    assert (origin.source, origin.iterations, origin.iteration) == (line_of(fun, "birth"), (2, 1), 1)


def test_a_nan_born_in_a_backward_pass():
    def loss(x):
        def step(total, row):
            return total + jnp.linalg.norm(row), None  # norm

        return lax.scan(step, 0.0, x)[0]

    rows = np.float32([[1, 2], [0, 0], [3, 4], [5, 6]])
    assert cj.find_nan(loss, rows) is None
    origin = cj.find_nan(jax.grad(loss), rows)
    assert (origin.source, origin.iteration, origin.backward) == (line_of(loss, "norm"), 1, True)
    assert sorted(origin.operands) == [0, np.inf]


def test_a_masked_nan_comes_back_in_the_gradient():
    def loss(x):
        roots = jnp.sqrt(x)  # birth
        return jnp.where(x > 0, roots, 0).sum()

    origin = cj.find_nan(jax.grad(loss), X)
    assert (origin.primitive, origin.source, origin.backward) == ("sqrt", line_of(loss, "birth"), False)


@pytest.mark.parametrize(
    ("fun", "primitive"),
    [
        (lambda x: x[jnp.array([0, 0])] + x.at[jnp.array([1, 9])].get(mode="fill"), "gather"),
        (lambda x: jnp.linalg.cholesky(jnp.diag(x)), "cholesky"),
        (lambda x: (x * jnp.inf).sum(), "reduce_sum"),
        (lambda x: jax.pure_callback(lambda x: np.full(4, np.nan, np.float32), x, x), "pure_callback"),
        (lambda x: lax.cond(x[0] > 0, lambda: np.nan, lambda: 1.0), "cond"),
    ],
)
def test_births_in_other_operations(fun, primitive):
    origin = cj.find_nan(fun, X)
    assert origin.primitive == primitive and "test_find_nan.py" in origin.source and primitive in str(origin)


def test_a_nan_in_an_argument_or_a_constant():
    origin = cj.find_nan(lambda params: params["w"].sum(), {"unused": np.nan, "w": np.float32([1, np.nan])})
    assert (origin.primitive, origin.argument, origin.index) == ("input", "params['w']", (1,))
    assert "already in params['w'][1]" in str(origin)

    def fun(x):
        return jnp.where(x > 0, x, jnp.nan)  # constant

    assert cj.find_nan(fun, X).source == line_of(fun, "constant")


def test_a_function_that_branches_on_values():
    def fun(x):
        while x.max() > 0:
            x = x - 4
        return jnp.log(x).sum()  # birth

    assert cj.find_nan(fun, X).source == line_of(fun, "birth")
    assert cj.find_nan(cj.jit(fun, must_compile=False), X).operands == [-8]


def test_across_devices():
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    fun = jax.shard_map(lambda x: lax.psum(jnp.sqrt(x + 2), "d"), mesh=mesh, in_specs=P("d"), out_specs=P())
    origin = cj.find_nan(fun, X)
    assert (origin.primitive, origin.operands) == ("sqrt", [-14])


def test_masked_nans_in_a_long_loop_do_not_pile_up():
    x = normal(20_000)
    tracemalloc.start()
    origin = cj.find_nan(lambda x: lax.fori_loop(0, 150, lambda _, x: jnp.where(x > 0, jnp.sqrt(x), x), x), x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert origin is None and peak < 50 * x.nbytes
