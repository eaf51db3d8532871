import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jax_clusterjit as cj
from tests.dynamic.oracle import array, assert_same, check, fallbacks

ROWS = np.array([0, 5, -1, 7, 12, -9, 31, 40, 2, 2])
KERNEL = np.arange(18, dtype=np.float32).reshape(2, 3, 3) / 9 - 1


def key():
    return jax.random.key(3)


def ranks(x):
    return jnp.argsort(x[:, 0])


def recurrence(x, reverse=False):
    return lax.scan(lambda h, row: (jnp.tanh(h + row), h * row), jnp.ones(3), x, reverse=reverse)


def convolve(x, stride, padding, **options):
    return lax.conv_general_dilated(x.T[None], KERNEL, (stride,), padding, **options)


def attention(x):
    scores = x @ x.T * x.shape[0] ** -0.5
    return jax.nn.softmax(jnp.where(jnp.tri(x.shape[0], dtype=bool), scores, -jnp.inf)) @ x


# Each takes an array of shape (n, 3).
ONE_AXIS = {
    "elementwise": lambda x: (jnp.log(x) / x, jax.nn.gelu(x), x.astype(int) // 0, jax.nn.softplus(x) > 1),
    "sums": lambda x: (x.sum(0), x.mean(), x.var(0, ddof=1), x.prod(0), jnp.nanmean(x), x.sum(1)),
    "pooled rows": jax.grad(lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 2), (2, 1), "VALID").sum()),
    "extremes": lambda x: (
        x.max(0),
        (-abs(x)).max(),
        abs(x).min(0),
        x.argmax(0),
        abs(x).argmin(),
        x.argmax(),
    ),
    "logic": lambda x: ((x != 0).all(0), (x == 0).any(), jnp.bitwise_and.reduce(~(x > 2).astype(jnp.uint8))),
    "integers": lambda x: ((-1 - (x > 0)).max(0), (x > 0).astype(jnp.uint8).argmin(0), (x > 0).sum()),
    "complex": lambda x: ((1j * jnp.nan_to_num(x, posinf=1, neginf=1)).sum(0), jnp.fft.rfft(x.clip(-2, 2))),
    "half": lambda x: (x.astype(jnp.bfloat16).max(0), x.astype(jnp.bfloat16) * x.shape[0]),
    "size": lambda x: (x.shape[0], x.size / 2, x * (x.shape[0] // 2), jnp.arange(x.shape[0]), 1 / x.shape[0]),
    "softmax": lambda x: (jax.nn.softmax(x, 0), jax.nn.log_softmax(x, 0), jax.nn.logsumexp(x)),
    "softmax parts": lambda x: (
        jax.nn.softmax(x, 0)[: x.shape[0] // 2 * 2].sum(0),
        jax.nn.softmax(jnp.where(x > 9, x, -jnp.inf), 0).T @ x,
        jnp.pad(jax.nn.softmax(x, 0), 1),
        jnp.exp(x - x.max(0, keepdims=True)).sum(),
    ),
    "products": lambda x: (x.T @ x, x @ x.T, jnp.einsum("ij,ik,il->jkl", x, x, x), jnp.linalg.norm(x)),
    "attention": attention,
    "cumulative": lambda x: (x.cumsum(0), jnp.cumprod(x, 0), lax.cummax(x), x.cumsum()),
    "backwards": lambda x: [f(x, reverse=True) for f in (lax.cumsum, lax.cummin, lax.cumlogsumexp)],
    "sort": lambda x: (jnp.sort(x, 0), ranks(x), jnp.argsort(x, 0, descending=True), jnp.sort(x > 0, 0)),
    "sort keys": lambda x: (jnp.lexsort((x[:, 0], x[:, 1] > 0)), jnp.sort(x, 1), jnp.median(x, 0)),
    "top_k": lambda x: (
        lax.top_k(x.T, 7),
        lax.top_k(jnp.where(x > 0, -x, x)[:, 0], x.shape[0]),
        lax.top_k((x.T > 0) - 2, 2),
    ),
    "slices": lambda x: (x[-1], x[1:], x[:-2], x[::2], x[-3:], x[2:5], x[x.shape[0] // 2 :], x[1::3, 1]),
    "reverse": lambda x: (x[::-1], x[::-2], jnp.roll(x, 2, 0), jnp.flip(x), jnp.diff(x, axis=0)),
    "dynamic slice": lambda x: (
        lax.dynamic_slice(x, (x.argmax() + 5, 0), (4, 3)),
        lax.dynamic_slice(x, (x.argmax(), 0), (x.shape[0] - 2, 2)),
        lax.dynamic_update_slice(x, jnp.ones((3, 3)), (30, 0)),
        lax.dynamic_update_slice(x, -x[3:], (x.argmin() % 5, 0)),
    ),
    "gather": lambda x: (x[ROWS], x.at[ROWS].get(mode="fill"), x.at[ROWS].get(mode="clip"), x[ranks(x)]),
    "narrow indices": lambda x: (x[ROWS.astype(np.int8)], x.at[ROWS.astype(np.uint32)].get(mode="fill")),
    "take along": lambda x: (jnp.take_along_axis(x, jnp.argsort(x, 0), 0), jnp.eye(3)[x.argmax(1)]),
    "scatter": lambda x: (x.at[ROWS].add(1.0), x.at[ROWS].mul(2.0, mode="clip"), x.at[-1].set(5.0)),
    "scatter rows": lambda x: (x.at[ranks(x)].set(x), jnp.zeros(3).at[x.argmax(1)].add(1.0)),
    "segments": lambda x: (jax.ops.segment_max(x, x.argmax(1), 3), jnp.bincount(x.argmin(1), length=3)),
    "windows": lambda x: (
        x.at[1:].set(x[:-1]),
        x.at[:-1].add(x[1:]),
        x.at[::2].set(0.0),
        x.at[2:-2, 1].max(0.5),
        x.at[1:-1, 1:].set(x[2:, :2]).at[1, 2].mul(3.0).at[1:-2:2].add(1.0),
        jnp.zeros((70, 3)).at[2 : x.shape[0] + 2].set(x),
    ),
    "columns": lambda x: (x.at[:, 1].set(x[:, 0]), x.at[1:, np.array([0, 2])].add(1.0)),
    "concatenate": lambda x: (
        jnp.concatenate([x, jnp.ones((2, 3)), -x]),
        jnp.stack([x, x]),
        jnp.tile(x, (2, 2)),
    ),
    "split": lambda x: (lax.split(x, (2, x.shape[0] - 5, 3)), jnp.repeat(x, 2, 0), jnp.unstack(x, axis=1)),
    "pad": lambda x: (jnp.pad(x, 2, constant_values=7), lax.pad(x, 1.0, [(x.shape[0], -1, 1), (0, 0, 0)])),
    "reshape": lambda x: (
        x.ravel(),
        x.T.ravel(),
        x.reshape(3, -1),
        jnp.stack([x, -x]).reshape(-1, 3).cumsum(0),
    ),
    "scan": lambda x: (recurrence(x), recurrence(x, reverse=True), lax.map(jnp.sum, x)),
    "scan across": lambda x: lax.scan(lambda c, column: (c + column, c.sum()), x[:, 0], x.T),
    "fori": lambda x: lax.fori_loop(0, x.shape[0], lambda i, total: total / 2 + x[i], jnp.zeros(3)),
    "while": lambda x: lax.while_loop(lambda y: jnp.nansum(y) < 100, lambda y: y + 1, abs(x).at[0, 0].set(0)),
    "lanes": lambda x: jax.vmap(lambda v: lax.while_loop(lambda v: v < 9, lambda v: 2 * v, v))(
        abs(x[:, 0]) + 1
    ),
    "cond": lambda x: lax.cond(x.mean() > 0, lambda: x - x.max(), lambda: x[::-1]),
    "random": lambda x: (
        x + jax.random.normal(key(), x.shape),
        jax.random.uniform(key(), x.T.shape),
        jax.random.randint(key(), (2, x.shape[0], 2), 0, 9),
        jax.vmap(jax.random.normal)(jax.random.split(key(), x.shape[0])),
    ),
    "convolve": lambda x: (convolve(x, 1, "SAME"), convolve(x, 2, "SAME"), convolve(x, 3, "VALID")),
    "pool": lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (3, 1), (2, 1), "SAME"),
    "search": lambda x: (jnp.searchsorted(jnp.arange(3.0), x), jnp.nonzero(x[:, 0] > 0, size=4)),
    "gammainc": lambda x: jax.scipy.special.gammainc(abs(x.clip(-3, 3)) + 1, 2.0),
    "solve": lambda x: jnp.linalg.solve(jnp.eye(3) + 0.1, x.T),
}

GRADIENTS = {
    "attention": lambda x: attention(x).mean(),
    "statistics": lambda x: x.var() + x.max() + jax.nn.log_softmax(x, 0)[-1, 0],
    "moves": lambda x: (jnp.concatenate([x[1:], x[::-1], x[::2]]).cumsum(0) ** 2).mean(),
    "indexing": lambda x: (
        (jnp.sort(x, 0)[ROWS] ** 2).sum() + (x.at[ROWS].add(x[0]).at[1:].set(x[:-1]) ** 2).sum()
    ),
    "scan": lambda x: recurrence(x)[0].sum() + jax.checkpoint(recurrence)(x)[1].mean(),
}

# Each takes arrays of shapes (n, m) and (m, 2).
TWO_AXES = {
    "product": lambda x, y: (x @ y, jax.nn.softmax(x, (0, 1)), x.mean(), x.argmax()),
    "layout": lambda x, y: (x.ravel(), x.reshape(y.shape[0], -1), jnp.concatenate([x, y.T]), x[-1, ::-1]),
    "indexing": lambda x, y: (x[ROWS, ROWS], x.at[1:, :-1].add(1.0), x.at[ROWS[:3]].set(y[:, 0])),
    "random": lambda x, y: jax.random.normal(key(), x.shape),
    "gradient": jax.grad(lambda x, y: jnp.tanh(x @ y).mean(), (0, 1)),
}


@pytest.mark.parametrize("name", ONE_AXIS)
def test_one_axis(name):
    check(ONE_AXIS[name], ["n, 3"], [{"n": 9}])


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients(name):
    check(jax.value_and_grad(GRADIENTS[name]), ["n, 3"], [{"n": 11}])


@pytest.mark.parametrize("name", TWO_AXES)
def test_two_axes(name):
    check(TWO_AXES[name], ["n, m", "m, 2"], [{"n": 7, "m": 10}])


def test_64_bit():
    with jax.enable_x64():
        for name in ("size", "scan", "windows"):
            check(ONE_AXIS[name], ["n, 3"], [{"n": 9}])


STEPS = [
    jnp.sin,
    lambda x: 1 / x,
    lambda x: x - x.max(0),
    lambda x: x / x.shape[0] + x.mean(0),
    lambda x: jnp.sort(x, 0),
    lambda x: x[::-1],
    lambda x: x[1:] - x[:-1],
    lambda x: x[::2],
    lambda x: jnp.concatenate([x, x[-2:] + 1]),
    lambda x: lax.cummax(x, reverse=True),
    lambda x: x.at[ROWS].add(x[-1]),
    lambda x: x.at[1:-1].set(x[2:]),
    lambda x: x.T.reshape(x.shape),
    lambda x: jnp.pad(x, [(1, 2), (0, 0)]),
    lambda x: x[ranks(x)],
    lambda x: lax.scan(lambda c, row: (row, jnp.minimum(c, row)), x[0], x, reverse=True)[1],
]


def test_top_k_ranks_negative_nans_and_infinities_above_the_padding():
    x = np.array([-np.nan, 2, -np.inf, -np.nan, -0.0, -np.inf], np.float32)
    top = cj.jit(lambda x: lax.top_k(x, 5), dynamic_shapes=("n",))
    assert top(x)[1].tolist() == [1, 4, 2, 5, 0] and not fallbacks(top, x)
    x = array("8, n", {"n": 1500}, 0)
    assert_same(cj.jit(lambda x: lax.top_k(x, 5), dynamic_shapes=("_, n",))(x), lax.top_k(x, 5))


@settings(max_examples=12)
@given(
    st.lists(st.sampled_from(STEPS), min_size=2, max_size=4),
    st.sampled_from([64, 128, 256]),
    st.integers(0, 99),
)
def test_generated_programs_at_the_edges_of_a_bucket(steps, edge, seed):
    def program(x):
        for step in steps:
            x = step(x)
        return x

    dynamic = cj.jit(program, dynamic_shapes=["n, 3"])
    x = array("n, 3", {"n": edge + seed % 3 - 1}, seed, special=True)
    assert cj.explain(dynamic, x).shape_fallbacks == []
    assert_same(dynamic(x), jax.jit(program)(x), tolerance=1e-2)
