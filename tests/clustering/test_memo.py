"""A function is recorded whole only if skipping its Python can never show."""

import dataclasses
import enum
import random
import types

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.clustering.helpers import assert_same, best_effort, check, clusters

X = jnp.linspace(-1.0, 2.0, 6)
SCALE = 1.0


def with_branch(helper):
    def f(x):
        y = helper(x)
        return y if jnp.sum(jnp.sin(x)) > 0 else None

    return f


def scaled_by_global(x):
    return jnp.tanh(x) * SCALE + 1


class Layer:
    gain = 1.0

    def __init__(self):
        self.weight = X

    def __call__(self, x):
        return jnp.tanh(x * self.weight) * self.gain * self.offset()

    def offset(self):
        return SCALE


def changing_world():
    """Pairs of a helper, and a function that changes something that it reads."""
    layer, module, table, buffer, cell = Layer(), types.ModuleType("config"), {"a": [X]}, np.ones(6), X
    module.rate = 1.0

    def with_default(x, scale=1.0):
        return jnp.tanh(x) * scale + 1

    def set_cell(n):
        nonlocal cell
        cell = X * n

    def tagged(x):
        return jnp.tanh(x) * tag.value

    def tag():
        pass

    tag.value = 1
    return {
        "global": (scaled_by_global, lambda n: globals().update(SCALE=float(n))),
        "global array": (scaled_by_global, lambda n: globals().update(SCALE=X * n)),
        "global of a method": (layer, lambda n: globals().update(SCALE=X * n)),
        "attribute": (layer, lambda n: setattr(layer, "weight", X * n)),
        "class attribute": (layer, lambda n: setattr(Layer, "gain", n)),
        "method": (layer, lambda n: setattr(Layer, "offset", lambda self: n)),
        "module": (lambda x: jnp.tanh(x) * module.rate, lambda n: setattr(module, "rate", n)),
        "container": (lambda x: jnp.tanh(x) * sum(table["a"]), lambda n: table["a"].append(X)),
        "numpy": (lambda x: jnp.tanh(x) * buffer, lambda n: buffer.fill(n)),
        "cell": (lambda x: jnp.tanh(x) * cell, set_cell),
        "default": (with_default, lambda n: setattr(with_default, "__defaults__", (n,))),
        "function attribute": (tagged, lambda n: setattr(tag, "value", n)),
        "under grad": (jax.grad(lambda x: layer(x).sum()), lambda n: setattr(layer, "weight", X * n)),
    }


@pytest.mark.parametrize("name", changing_world())
def test_every_change_is_seen(name, monkeypatch):
    for owner, attribute in ((Layer, "gain"), (Layer, "offset")):
        monkeypatch.setattr(owner, attribute, getattr(owner, attribute))
    monkeypatch.setitem(globals(), "SCALE", 1.0)
    helper, change = changing_world()[name]
    f = with_branch(helper)
    wrapper = best_effort(f)
    for n in (1, 1, 1, 2, 3, 3):
        change(n)
        assert_same(wrapper(X), f(X))


def effects():
    """Pairs of a helper, and a function that counts its effects."""
    log, box, generator, numbers = [], Layer(), random.Random(0), iter(range(100))
    buffer, cell = np.zeros(1), 0

    class Counter:
        count = 0

        @classmethod
        def bump(cls, x):
            cls.count += 1
            return jnp.sin(x)

    def set_cell(x):
        nonlocal cell
        cell += 1
        return jnp.sin(x)

    def add_in_place(x, target=buffer):
        target += 1
        return jnp.sin(x)

    def set_attribute(x):
        box.weight += 1
        return jnp.sin(x)

    return {
        "append": (lambda x: log.append(1) or jnp.sin(x), lambda: len(log)),
        "under vmap": (jax.vmap(lambda x: log.append(1) or jnp.sin(x)), lambda: len(log)),
        "in tree.map": (lambda x: jax.tree.map(lambda v: log.append(1) or v * 2, x), lambda: len(log)),
        "cell": (set_cell, lambda: cell),
        "class": (Counter.bump, lambda: Counter.count),
        "attribute": (set_attribute, lambda: box.weight),
        "numpy": (add_in_place, lambda: buffer),
        "random": (lambda x: x * generator.random(), generator.getstate),
        "iterator": (lambda x: x * next(numbers), lambda: next(numbers)),
    }


@pytest.mark.parametrize("name", effects())
def test_no_effect_is_skipped_or_repeated(name):
    (helper, count), (plain_helper, plain_count) = effects()[name], effects()[name]
    wrapper, f = best_effort(with_branch(helper)), with_branch(plain_helper)
    for _ in range(4):
        assert_same((wrapper(X), count()), (f(X), plain_count()))


def swallows_errors(x):
    try:
        return x * float(x[0])
    except TypeError:
        return x


class Suppress:
    def __enter__(self):
        pass

    def __exit__(self, *error):
        return True


def suppresses_errors(x):
    with Suppress():
        x = x * float(x[0])
    return x


MATRIX = np.eye(6)


@pytest.mark.parametrize(
    "helper",
    [
        swallows_errors,
        suppresses_errors,
        lambda x: MATRIX.dot(jnp.sin(x)),
        lambda x: MATRIX.at[0].set(x),
        lambda x: jnp.sin(x) * MATRIX.itemsize,
        lambda x: (x * 2, f"{(x > 0)}"),
        lambda x: {str(x > 0): x},
        lambda x: print("called") or x * 2,
        lambda x: jax.debug.print("{}", x > 0) or x * 2,
        lambda x: jax.device_get(x * 2),
        lambda x: x * isinstance(x, jax.core.Tracer),
        lambda x: x * (x is X),
        lambda x: np.asarray(x) * 2,
        lambda x: list((lambda: zip(x * 2, (v + 1 for v in x), strict=True))()),
        lambda x: jnp.finfo(x.dtype).eps * x + (lambda: jnp.finfo(x.dtype))().bits,
        lambda x: (x * 2, np.arange(3)),
    ],
)
def test_helper_cannot_tell_that_it_was_traced(helper):
    check(with_branch(helper), (X,), (X + 1,))


@pytest.mark.parametrize("numbers", [[0, 1, 2, 3], np.arange(4)])
def test_number_in_a_key_is_not_traced(numbers):
    def f(x):
        biases = {"b1": x, "b3": -x}
        for number in numbers:
            x = (lambda n, v: jnp.tanh(v * 2) + biases.get(f"b{n}", 0.0))(number, x)
            print(end="")
        return x

    check(f, (X,))


def test_new_sentinel_is_new_on_each_call():
    wrapper = best_effort(lambda x: (object(), jnp.sin(x) * 2))
    assert wrapper(X)[0] is not wrapper(X)[0]


def test_returned_argument_is_the_same_object():
    def f(params):
        return (lambda p: (p, p[0], p[0] * 2))(params)

    wrapper, params = best_effort(f), [X]
    for _ in range(3):
        same, first, _ = wrapper(params)
        assert same is params
        assert first is X


@pytest.mark.parametrize(
    "helper",
    [
        lambda x, s: x * s + jnp.sin(x) / s,
        lambda x, s: (jnp.sin(x) * (1 / (s - 3)), s * 0.1),
        lambda x, s: jnp.sin(x) * isinstance(s, int),
        lambda x, s: jnp.sin(x) ** s + x[int(s)],
        lambda x, s: jnp.full(int(s), s * 50, jnp.uint8),
        lambda x, s: jnp.array(s * 60, jnp.uint8),
    ],
)
@pytest.mark.parametrize("kind", [int, float])
def test_changing_scalars_keep_their_meaning(helper, kind):
    check(lambda x, s: x[0] < 0 and helper(x, s), *[(X, kind(s)) for s in (1, 2, 3, 5)], tolerance=1e-6)


@pytest.mark.parametrize("use", [lambda n: jnp.arange(3) ** n, lambda n: jnp.array(n, jnp.uint8)])
def test_changing_integer_is_still_checked(use):
    check(lambda n: print(end="") or use(n), (2,), (3,), (4,), (-1,))


def test_zero_keeps_its_sign():
    wrapper = best_effort(lambda x, s: x[0] < 0 and jnp.signbit(jnp.abs(jnp.sin(x)) * s * 2))
    for zero in (0.0, 0.0, 0.0, -0.0, 0.0):
        assert bool(wrapper(X, zero).all()) == (str(zero) == "-0.0")


class Trainer:
    def __init__(self):
        print("made", end="")
        self.weight, self.history, self.rate = X, [], 0.1

    def loss(self, weight, x):
        return (jnp.tanh(weight * x) ** 2).sum()

    def noisy(self):
        self.history.append(None)
        return len(self.history)

    def step(self, x):
        value, gradient = jax.value_and_grad(self.loss)(self.weight, x)
        self.history.append(float(value))
        self.rate *= 0.9
        self.weight -= self.rate * gradient
        return through_helper(self, x)


def through_helper(trainer, x):
    return (lambda model: jnp.sin(x) * late(model))(trainer)


def late(model):
    return model.noisy()


def test_attributes_that_a_loss_does_not_name_are_no_obstacle():
    trainer, plain, wrapper = Trainer(), Trainer(), best_effort(Trainer.step)
    for _ in range(4):
        assert_same((wrapper(trainer, X), vars(trainer)), (plain.step(X), vars(plain)))
    assert "tanh" in clusters(Trainer.step, trainer, X)[0].primitives


def test_method_named_only_by_code_that_is_met_later_is_still_checked():
    def f(trainer, x):
        return (lambda model, use: jnp.sin(x) * use(model))(trainer, late)

    trainer, wrapper = Trainer(), best_effort(f)
    for count in range(1, 5):
        assert_same(wrapper(trainer, X), jnp.sin(X) * count)


def test_flax_interceptor_is_not_skipped():
    model, seen = Linen(), []
    params = model.init(jax.random.key(0), X)
    wrapper = best_effort(lambda params, x: float(model.apply(params, x)))
    wrapper(params, X)
    with nn.intercept_methods(lambda method, args, kwargs, _: seen.append(1) or method(*args, **kwargs)):
        model.apply(params, X)
        once = len(seen)
        wrapper(params, X)
    assert len(seen) == 2 * once


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass(frozen=True)
class Config:
    rate: float = 0.1
    mode: Mode = Mode.FAST


class Net(eqx.Module):
    mlp: eqx.nn.MLP

    def __init__(self, key):
        self.mlp = eqx.nn.MLP(6, 1, 4, 1, key=key)

    def __call__(self, x):
        return self.mlp(x)[0]


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.relu(nn.Dense(2)(x)).sum(-1)


def train(loss_and_grad, params, batch):
    """Checks three steps of Adam, and returns the clusters of a step."""
    optimizer = optax.adam(Config().rate)

    def step(params, state, batch):
        loss, grads = loss_and_grad(params, batch, Config())
        if not jnp.isfinite(loss):
            return params, state
        updates, state = optimizer.update(grads, state)
        return eqx.apply_updates(params, updates), state

    wrapper = best_effort(step)
    state = expected = params, optimizer.init(eqx.filter(params, eqx.is_array))
    for _ in range(3):
        state, expected = wrapper(*state, batch), step(*expected, batch)
        assert_same(state, expected, 1e-3)
    return clusters(step, *state, batch)


def test_equinox_and_optax_step_is_two_clusters():
    loss = eqx.filter_value_and_grad(lambda net, xs, config: jax.vmap(net)(xs).mean() * config.rate)
    found = train(loss, Net(jax.random.key(0)), jnp.stack([X, -X]))
    assert [cluster.compiled for cluster in found] == [True, True]
    assert "dot_general" in found[0].primitives


def test_flax_step_on_a_numpy_batch_is_two_clusters():
    model, batch = Linen(), np.linspace(-1, 1, 12).reshape(2, 6)
    loss = jax.value_and_grad(lambda params, xs, config: model.apply(params, xs).mean() * config.mode.value)
    found = train(loss, model.init(jax.random.key(0), batch), batch)
    assert [cluster.compiled for cluster in found] == [True, True]
    assert "dot_general" in found[0].primitives


def test_a_train_state_that_counts_in_python_has_its_update_compiled():
    from flax.training.train_state import TrainState

    def step(state):
        return state.apply_gradients(grads={"w": jnp.sin(state.params["w"])})

    wrapper = best_effort(step)
    state = expected = TrainState.create(apply_fn=None, params={"w": X}, tx=optax.sgd(0.1, momentum=0.9))
    for _ in range(40):
        state, expected = wrapper(state), step(expected)
    assert_same(state, expected)
    assert len(wrapper.compiled) <= 2 and any("mul" in each.primitives for each in clusters(step, state))


def test_a_package_built_on_jax_is_read_in_modules_that_do_not_import_it(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages" / "sampler").mkdir(parents=True)
    (folder / "kernels.py").write_text("import jax\ndef kernel(x): return jax.numpy.sin(x) * 2 + x - 1")
    (folder / "api.py").write_text("from .kernels import kernel\ndef step(x): return kernel(x)")
    monkeypatch.syspath_prepend(folder.parent)
    from sampler.api import step

    (cluster,) = clusters(lambda x: float(step(x).sum()), X)
    assert "sin" in cluster.primitives


@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="flax.nnx is tested on the oldest JAX")
def test_nnx_module_is_updated_in_place():
    from flax import nnx

    def step(model, x):
        y = model(jnp.sin(x) * 2)
        if y.sum() < 100:
            model.bias[...] += y * 0.1 + 1
        return y

    wrapper, (model, plain) = best_effort(step), (nnx.Linear(6, 2, rngs=nnx.Rngs(0)) for _ in range(2))
    for _ in range(3):
        assert_same((wrapper(model, X), model.bias[...]), (step(plain, X), plain.bias[...]))
