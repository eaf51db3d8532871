"""A best-effort function does what the plain one does."""

import collections
import copy
import dataclasses
import functools
import hashlib
import linecache
import logging
import pickle
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special
from jax.sharding import NamedSharding, PartitionSpec

import jax_clusterjit as cj
from tests.clustering.helpers import (
    LAYERS,
    assert_same,
    best_effort,
    check,
    clusters,
    outcome,
    without_source,
)

X = jnp.linspace(-1.0, 2.0, 6)
Pair = collections.namedtuple("Pair", "first second")


def work(x):
    return jnp.tanh(x * 2 + 1) - x / 3


def branches(x):
    y = work(x)
    if y.sum() > 0:
        return y * 2, "positive"
    print("negative", int(y.argmax()), f"{y.sum():.1f}", y > 0)
    return -y.T, None


def conversions(x):
    y = work(x)
    n = (y > 0).sum()
    as_python = int(n), float(y[0]), y[1].item(), bool(y[2] > 0), complex(y[3]), y.tolist(), [1, 2][n % 2]
    return as_python, np.asarray(y), np.sum(y), np.exp(y), jax.device_get(y), len(y), list(range(n))


def host_libraries(x):
    y = work(x)
    z = scipy.special.erf(y) + np.linalg.norm(y)
    return work(z * y), np.float64(2) * y, np.arange(6) + y, z


def host_values_through_jax(x):
    a, s = np.asarray(x), float(x[0])
    kept = jnp.reshape(a, (2, 3)), jax.tree.map(lambda v: v, a), type(jax.lax.stop_gradient(s)).__name__
    return kept, jnp.asarray(a), jnp.full(2, s), jnp.broadcast_arrays(a, x), jnp.ndim(s)


def closures(x):
    def double():
        return y * 2

    y = x * 2 + 1
    z = double() + x * 3
    y = z * 2 + 1
    while (total := jnp.abs(y).sum()) > 9:
        y = y / 2
    return z, double() + 1, total, {i: (x * i + 1) * 2 for i in range(2)}


def references(x):
    ref = jax.new_ref(work(x))
    ref[0] = work(x)[1]
    ref[...] += work(x)
    return ref[...] * 2


def introspection(x):
    y = work(x)
    facts = type(y).__name__, isinstance(y, jax.Array), isinstance(y, jax.core.Tracer), y.weak_type, y.nbytes
    return (
        facts,
        y.committed,
        str(y.devices()),
        hasattr(y, "nothing"),
        y is y,
        isinstance(y, type(x)),
        jnp.asarray(y) is y,
    )


def copies(x):
    y = work(x)
    return copy.copy(y), copy.deepcopy([y]), pickle.loads(pickle.dumps(y)), y.block_until_ready()


def indexing(x):
    y = work(x)
    i = int(y.argmin())
    rows = y[i], y[i + 10], y[-i - 10], y[i : i + 2], y[i : i + 99], y[::-1], y[None, ..., i], y[y.argmax()]
    first, *rest = y
    return (
        rows,
        first,
        rest,
        y.at[i].set(0).at[i + 9].add(1),
        x.at[1:3].mul(y[:2]).at[i].apply(jnp.sin).at[9].get(mode="fill"),
        y[[0, 1],],
    )


def weak_types(x):
    half = jnp.asarray(0.5) * 2 + 1
    if x[0] > half:
        half += 1
    return half, half * x.astype(jnp.bfloat16), jnp.full(2, 3) ** 2, 2**x, x**2, x.astype(jnp.int8) + 1


def random_keys(x):
    key = jax.random.key(int(x[0] > 0))
    key, other = jax.random.split(key)
    noise = jax.random.normal(other, x.shape)
    return (key, x + noise) if noise[0] > 0 else (jax.random.fold_in(key, 3), x - noise)


def mutation(x):
    box = {"x": work(x), "list": [x]}
    alias = box["list"]
    box["x"] += 1
    alias += [box["x"] * 2]
    box["list"][0] -= work(x)
    return box, alias is box["list"], Pair(work(x), (alias[1],))


def numpy_buffer(x):
    buffer = np.ones(6, np.float32)
    before = work(x) * buffer
    buffer[:] = 5
    buffer[0] = before[0]
    alias = buffer
    alias += x
    return before, work(x) + buffer, alias, alias is buffer


def errors(x):
    y = work(x)
    try:
        y = y @ jnp.ones(5)
    except TypeError as error:
        print(error)
    if y[0] > 0:
        return y + 2**40
    return bool(y)


def transformations(x):
    gradient = jax.grad(lambda v: work(v).sum())(x)
    branching = jax.grad(lambda v: (v**2).sum() if v[0] > 0 else (v * gradient).sum())(x)
    scanned = jax.lax.scan(lambda c, v: (c + v * gradient[0], c), 0.0, work(x))
    return jax.vmap(work)(gradient), branching, scanned, jax.jit(lambda v: v + gradient)(work(x))


def settings(x):
    y = work(x)
    with jax.enable_x64(True):
        wide = work(y.astype(jnp.float64)) * 1.1
    with jax.numpy_dtype_promotion("strict"), jax.disable_jit():
        y = work(y)
    with jax.default_prng_impl("rbg"):
        key = jax.random.PRNGKey(0)
    return wide, y * 1.1, key, jax.random.PRNGKey(0)


def donation(x):
    own = x + 1
    if own[0] > 100:
        return None
    pending = work(own)
    donated = jax.jit(lambda v: v * 2, donate_argnums=0)(own)
    return pending, donated, own.is_deleted()


class Simulation:
    def __init__(self, x, step=jax.jit(lambda v: v * 2, donate_argnums=0)):  # noqa: B008
        self.step, self.x = step, step(x)

    def __iter__(self):
        for _ in range(3):
            self.x = self.step(self.x)
            yield self.x


def donation_out_of_sight(x):
    own, other = (jax.device_put(np.array(x)) for _ in range(2))
    results = [work(own), (simulation := Simulation(own)).x + 1]
    for state in simulation:
        results.append(work(state))
    states = iter(simulation)
    results += [work(next(states)), work(next(states)), work(other), *map(simulation.step, [other])]
    return results, [work(state) for _, state in enumerate(simulation)]


def buffers(x):
    print(end="")
    return np.frombuffer(x * 2, np.float32), bytes(x * 4), hashlib.sha256(-x).hexdigest()


def name_that_is_never_read(x):
    if x[0] > 100:
        scale = 2
    return work(x) * 2 + sum([scale * v for v in []]) + 1


def devices(x):
    there = jax.device_put(x, jax.devices("cpu")[1])
    elsewhere = jax.device_put(x, jax.devices("cpu")[2])
    results = work(there), work(x), work(elsewhere), work(there) + work(x)
    return results if x[0] > 0 else there + elsewhere


def meshes(x):
    mesh = jax.make_mesh((2,), ("a",), devices=jax.devices("cpu"))
    y = work(x)
    with jax.set_mesh(mesh):
        z = work(jax.device_put(y, NamedSharding(mesh, PartitionSpec("a"))))
    return y, z * 2


def generators(x):
    def halves(v):
        while v.max() > 0.5:
            v = v / 2
            yield v

    return list(halves(work(x) + 2)), sum(v * 2 for v in x), sorted(work(x)), max(x[0], x[1])


def other_thread(x):
    y, seen = work(x), []
    ready, late = threading.Lock(), []
    ready.acquire()
    thread = threading.Thread(target=lambda: seen.append(ready.acquire() and late[0] * 2))
    thread.start()
    late.append(work(y))
    ready.release()
    while not seen:
        pass
    return seen, late


def recursion(x, depth=400):
    return recursion(x, depth - 1) if depth else work(x)


PROGRAMS = [
    *(branches, conversions, host_libraries, introspection, copies, indexing, weak_types, random_keys),
    *(mutation, numpy_buffer, errors, transformations, settings, donation, devices, meshes, generators),
    *(other_thread, recursion, host_values_through_jax, closures, references),
    *(donation_out_of_sight, buffers, name_that_is_never_read),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_program_acts_as_it_does_eagerly(program):
    check(program, (X,), (-X * 3 - 2,), (X + 4,))


@pytest.mark.parametrize("layers", ["base", "calls"])
@pytest.mark.parametrize(
    "program", [branches, conversions, indexing, mutation, numpy_buffer, transformations]
)
def test_each_layer_agrees(program, layers):
    check(program, (X,), (-X * 3 - 2,), layers=LAYERS[layers])


@pytest.mark.parametrize(
    "value", [np.linspace(-1, 2, 6), np.float32([1, 2]), np.arange(3), np.float32(2), 2.0, 3]
)
def test_numpy_and_python_arguments_keep_their_own_arithmetic(value):
    check(lambda v: (v / 3, work(v), v * X[0]), (value,), (value * 2,), (value * 3,), tolerance=1e-6)


TEXT = """
count = 0
def helper(v):
    return jnp.tanh(v) * 2
def f(x):
    global count
    count += 1
    y = helper(x) + jnp.sin(x) * [jnp.cos][0](x)
    if jnp.sum(y) > 0:
        return jax.nn.relu(y - 1) * 3 + y, type(y).__name__
    return missing(y)
"""


def test_function_without_source_is_clustered():
    f = without_source(TEXT)
    wrapper = check(f, (X,), (-X,))
    assert f.__globals__["count"] == 8
    assert wrapper.compiled
    assert "tanh" in [name for cluster in clusters(f, X) for name in cluster.primitives]


def test_source_that_has_changed_since_it_was_run_is_not_used(monkeypatch):
    text = "def f(x):\n    y = jnp.sin(x) * 2\n    return y + 1 if y[0] < 0 else y\n"
    namespace = {"jnp": jnp}
    exec(compile(text, "<cell 1>", "exec"), namespace)
    monkeypatch.setitem(linecache.cache, "<cell 1>", (0, None, text.replace("2", "3").splitlines(True), ""))
    check(namespace["f"], (X,))


def test_lambdas_on_one_line_are_told_apart():
    first, second = lambda x: x + 1 if x[0] else x, lambda x: x * 5 if x[0] else x
    check(first, (X,))
    check(second, (X,))


class Base:
    def scale(self, x):
        return x * 2 if x[0] < 0 else x


class Model(Base):
    def __init__(self):
        self.__weight = X
        self.history = []

    @cj.jit(must_compile=False)
    def scale(self, x, *, by=3):
        self.__weight -= work(super().scale(x)) * by
        self.history.append({"weight": (self.__weight,)})
        return self.__weight


def test_values_stored_in_objects_are_real_arrays():
    model, plain = Model(), Model()
    for _ in range(4):
        result = model.scale(X)
        assert_same(result, Model.scale.__wrapped__(plain, X))
        assert result is model.history[-1]["weight"][0]
    assert_same(vars(model), vars(plain))


@dataclasses.dataclass(frozen=True, slots=True)
class Result:
    value: jax.Array


stored = None


def test_values_stored_in_globals_and_cells_are_real_arrays_also_after_an_error():
    cell = []

    def f(x):
        global stored
        nonlocal cell
        stored, cell = work(x), Result(work(x) * 2)
        Base.last = work(x) * 3
        raise KeyError(work(x) * 4)

    for _ in range(3):
        with pytest.raises(KeyError) as error:
            best_effort(f)(X)
        assert_same([stored, cell.value, Base.last, *error.value.args], [work(X) * n for n in (1, 2, 3, 4)])


def test_value_that_escapes_unseen_acts_as_its_array():
    def f(x):
        y = work(x)
        return iter([y]) if x[0] < 0 else None

    y, expected = next(best_effort(f)(X)), work(X)
    uses = [
        *(jnp.sin, np.asarray, jax.jit(work), jax.device_get, jax.device_put, jax.vmap(work), jax.lax.neg),
        *(jax.grad(lambda v: v @ v), lambda v: X + v, lambda v: v.at[0].set(1), repr, lambda v: X[v > 0]),
        lambda v: jax.jit(lambda: v + 1)(),
        lambda v: jax.jit(work).lower(v).compile()(v),
        lambda v: cj.jit(work)(v),
    ]
    for use in uses:
        np.testing.assert_array_equal(use(y), use(expected))


def test_traceback_and_log_name_the_users_line(caplog):
    def f(x):
        y = work(x)
        logging.getLogger("test").warning("at %d", y.argmax())
        return y + jnp.ones(5)

    with pytest.raises(TypeError) as error:
        best_effort(f)(X)
    lines = [frame.line for frame in traceback.extract_tb(error.tb) if frame.name == "f"]
    assert lines == ["return y + jnp.ones(5)"]
    assert (caplog.records[0].funcName, caplog.records[0].getMessage()) == ("f", f"at {work(X).argmax()}")


def test_debug_nans_fires_where_the_nan_is_made():
    def f(x):
        with jax.debug_nans(True):
            jnp.log(work(x) - 10)
        return x

    with pytest.raises(FloatingPointError):
        best_effort(f)(X)


def test_transfer_guard_fires():
    def f(x):
        y = work(x)
        with jax.transfer_guard("disallow"):
            return y * y + np.ones(6, np.float32)

    with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed"):
        best_effort(f)(X)


def test_outer_transformations():
    f = cj.jit(lambda x: work(x).sum() if x[0] > 0 else (x**2).sum(), must_compile=False)
    for x in (X, -X) * 2:
        assert_same(jax.value_and_grad(f)(x), jax.value_and_grad(f.__wrapped__)(x))
    assert_same(jax.vmap(cj.jit(work, must_compile=False))(X), work(X))


@jax.custom_vjp
def clip_gradient(x):
    return x * 1


clip_gradient.defvjp(lambda x: (x * 1, None), lambda _, g: (g / g.max() if g.max() > 1 else g,))


def branching_loss(x):
    y = clip_gradient(work(x) * 3) * 5
    scale = float(jax.lax.stop_gradient(y).max())
    print(isinstance(y, jax.core.Tracer), isinstance(work(X), jax.core.Tracer))
    while y.max() > 1:
        y = jnp.tanh(y / 2) + x * 0.01
    return jnp.log(y[y > 0]).sum() * scale, {"y": y}


def test_clusters_are_compiled_under_an_outer_derivative():
    wrapper = best_effort(branching_loss)
    expected = outcome(jax.grad(branching_loss, has_aux=True), (X,))
    for _ in range(3):
        assert_same(outcome(jax.grad(wrapper, has_aux=True), (X,)), expected)
    assert wrapper.compiled


def test_function_that_a_transformation_or_a_solver_calls_back_is_clustered():
    def mapped(x):
        return jax.vmap(lambda v, s: work(v) * 2 if work(s).sum() > 0 else v, (0, None))(x, x)

    def solved(x):
        return scipy.optimize.brentq(lambda v: float(work(x * v).sum()) - 2, 0, 5, xtol=1e-5)

    for f in (mapped, solved):
        assert check(f, (X,), tolerance=1e-3).compiled


def test_threads_share_one_function():
    wrapper = cj.jit(functools.partial(indexing), must_compile=False)
    inputs = [X * sign for sign in (1, -1)] * 12
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(wrapper, inputs))
    assert_same(results[-4:], [indexing(x) for x in inputs[-4:]])


def test_options_of_jax_jit():
    def f(x, n):
        return work(x) * n if x[0] < 0 else x, n

    x = X + 0
    wrapper = cj.jit(f, must_compile=False, static_argnums=1, donate_argnums=0)
    assert_same(wrapper(x, 2), f(X, 2))
    assert not x.is_deleted()
    sharding = NamedSharding(jax.make_mesh((2,), ("a",), devices=jax.devices("cpu")), PartitionSpec("a"))
    for options in (
        {"in_shardings": (sharding,), "static_argnames": "n"},
        {"out_shardings": (sharding, None)},
    ):
        result, n = cj.jit(lambda x, n: (work(x), n), must_compile=False, **options)(X, 2)
        assert (result.sharding.is_equivalent_to(sharding, 1), n) == (True, 2)
        np.testing.assert_allclose(result, work(X), rtol=1e-5)
