"""Loops that run inside XLA end with Python's own values, types and effects."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.clustering.helpers import assert_same, best_effort, check, clusters

X = jnp.linspace(0.5, 2.0, 4)


def counters(x):
    count, rate, seen = 0, 1.0, False
    while x.sum() > 0.01 and not count >= 1000:
        x = x * 0.7
        rate = rate * 0.9 + 1 / 3
        count += 1
        if count % 4 == 3:
            seen = True
    return x, count, rate, seen


def break_and_else(x):
    for i in range(3, 40, 2):
        x = x * 0.8 + 0.001 * i
        if x.max() < 0.2:
            break
    else:
        return x, "exhausted", i
    return x, "broke", i


def break_and_continue(x):
    skipped = 0
    while True:
        x = x - 0.1
        if 0.3 < x[0] < 0.8:
            skipped += 1
            continue
        last = x * 2
        if x[3] < 0:
            break
    return x, last, skipped


def early_return(x):
    for step in range(100):
        x = x * 1.3
        if x[0] > 50:
            return step, x
        if step % 7 == 6:
            print("step", step, int(x[0]))
    return None


def raises(x):
    n = 9
    while x[0] > 1e-9:
        n -= 1
        x = x * 0.9 * (1 / n)
    return x


def big_integers(x):
    n = 1
    while x[0] > 1e-12:
        n, x = n * 3 - n // 2, x / 2
    return n, x


def nested(x):
    for _ in range(9):
        t = 4.0
        while True:
            new = x - t * jnp.sin(x)
            if jnp.cos(new).sum() >= jnp.cos(x).sum() or t < 0.01:
                break
            t /= 2
        for scale in (0.5, 1.5):
            new = new * scale + 0.1
        x = new
    return x, t


def logs(x):
    errors, indices = [9.0], []
    while len(errors) < 150:
        x = jnp.roll(x, 1) * 0.99
        errors.append(x[0].item())
        if x[0] > x[1]:
            indices.append(int(jnp.argmax(x)))
    return errors, indices


def changes_type(x):
    total, best = 0, math.inf
    while total < 30:
        total = total + x.sum()
        x = x * 1.1
        best = min(best, math.sqrt(float(x[0])))
    return total, best


def pytrees(x):
    params = start = {"w": x, "b": [x[0], 1.0]}
    while params["w"].sum() > 0.1:
        params = jax.tree.map(lambda p: p * 0.5, params)
    return params, start


def updates(x):
    out, key = jnp.zeros(40), jax.random.key(0)
    for i in range(40):
        key, sub = jax.random.split(key)
        out = out.at[i].set(x[i % 4] * i + jax.random.normal(sub) + jnp.exp(-i))
    return out, key


def numpy_operand(x):
    a = np.eye(4) / 2
    while x[0] > 1e-3:
        x = a @ x
    return x


def logs_of_arrays(x):
    samples, pairs = [x], []
    while len(samples) < 140:
        x = jnp.roll(x, 1) * 0.99
        if x[0] > x[1]:
            samples.append(x)
            pairs.append((len(samples), x[0]))
        else:
            samples.append(-x)
    return samples, pairs


def rows(x):
    table = jnp.outer(jnp.arange(30.0), x)
    for step, (row, other) in enumerate(zip(table, range(3, 28)), start=5):  # noqa: B905
        x = x * 0.5 + row * math.cos(step) + other
        if step == 12:
            print(other, int(row[3]))
        if x[0] > 100:
            break
    return x, step, row


class Decay:
    def __init__(self, x):
        self.x, self.count, self.is_done, self.history = x, 0, False, []

    def step(self):
        self.x *= 0.7
        self.count += 1
        return self.x.sum()


def changes_objects(x):
    decay, state = Decay(x), {"best": [x[0], 0]}
    best = state["best"]
    while not decay.is_done:
        decay.step()
        state["best"][1] += 1
        if decay.x[0] < 0.1:
            state["best"][0] = decay.step() + best[1]
        if decay.count == 4:
            print(decay.count, best[1])
        decay.is_done = bool(decay.x[0] < 1e-3)
    return decay.__dict__, best


def clipped(x):
    size = jnp.abs(x).max()
    if size > 1:
        return x / size, 1
    if size < 0.02:
        raise ValueError("It has vanished.")
    return x, 0


def branching_helper(x):
    history, table = {"clips": []}, jnp.arange(42.0)
    for step in range(12):
        x, was_clipped = clipped(x * 0.9 + table[4 * step : 4 * (step + 1)].min(initial=9) / 100)
        history["clips"].append(was_clipped)
    return x, history


def skips_an_update(x):
    params = {"w": x}
    for step in range(12):
        if step == 7:
            continue
        params = jax.tree.map(lambda w: w * 0.8, params)
        if params["w"][0] < 0:
            break
    return params


class Owner:
    def __init__(self):
        self.losses = []


def logs_to_members(x):
    owner, history = Owner(), {"loss": []}
    for step in range(12):
        x = x * 0.9
        owner.losses.append(float(x[0]))
        history["loss"].append((step, x[1]))
    return owner.losses, history


def uses_math(x):
    total = 0.0
    for i in range(12):
        total += math.sqrt(float(x[0]) - 0.01) + math.exp(-i) + math.floor(i / 3)
        for j in range(10, i, -2):
            x = x * 0.99 + 0.001 * j
        if math.isnan(total):
            break
    return x, total


ROLLED = [
    *(counters, break_and_else, break_and_continue, early_return, big_integers, nested, logs, changes_type),
    *(pytrees, updates, numpy_operand, logs_of_arrays, rows, changes_objects),
    *(branching_helper, skips_an_update, logs_to_members, uses_math),
]


def shares_a_list(x):
    params = best = [x]
    while x[0] > 0.01:
        x = x / 2
        params = [x]
        if x[0] < 0.1:
            best = params
    return best is params, best


def mutates(x):
    stack = list(range(30))
    while x[0] > 0.001:
        x = x / 2 + 0.00001 * stack.pop()
    return x, stack


def closure_reads_variable(x):
    def scale():
        return 1 / count

    count = 1
    while x[0] > 1e-4:
        x, count = x * scale(), count + 1
    return x, count


def writes_to_numpy(x):
    buffer = np.zeros(4, np.float32)
    while x[0] > 0.01:
        view = buffer
        view += 1
        x = x / 2 + 0.0001 * view
    return x, buffer


def grows(x):
    while x.sum() < 100:
        x = jnp.concatenate([x * 2, x[:1]])
    return x


def guards_an_endless_loop(x):
    while x[0] > 0.01:
        x = x / 2
        if x[0] > 1:
            x = jax.lax.while_loop(lambda v: (v[0] < 1) | (v[0] > 2), lambda v: v / 2, x)
    return x


def changes_what_it_made(x):
    for _ in range(12):
        options = [x, x / 2]
        if x[0] < 0.3:
            options += [x + 1]
        x = options[-1]
    return x


def changes_a_class(x):
    Decay.total = 0
    while x[0] > 1e-3:
        Decay.total += 1
        x = x / 2
    return Decay.total


def changes_an_object_in_its_test(x):
    decay = Decay(x)
    while decay.step() > 1e-3:
        pass
    return decay.__dict__


def compares_with_false(x):
    is_done = False
    while is_done is False:
        x = x * 0.7
        is_done = bool(x[0] < 1e-3)
    return x


def formats_its_counter(x):
    rates, step = {"5": 0.1}, 0
    while x[0] > 1e-3:
        x, step = x * rates.get(f"{step}", 0.6), step + 1
    return x


def compares_identities(x):
    best = start = x
    while x[0] > 1e-3:
        x = x / 2
        if x[0] > 100:
            best = x
    return best is start


def leaves_a_product_to_numpy(x):
    matrix = np.eye(4, dtype=np.float32)
    while x[0] > 1e-3:
        x = x / 2
        y = matrix.dot(x)
    return y


def reads_a_value_inside_a_derivative(x):
    while x[0] > 0.1:
        x = x / 2 - 0.001 * jax.grad(lambda v: v.sum() * v[0].item())(x)
    return x


def overflows(x):
    for step in range(250, 260):
        x = x + jnp.array(step, jnp.uint8) if x[0] > 0 else x
    return x


def takes_a_negative_power(x):
    for step in range(5, -5, -1):
        x = x + jnp.arange(4) ** step if x[0] > 0 else x
    return x


def unbound(x):
    while x[0] > 3:
        x = last = x / 1.1
    return last


@pytest.mark.parametrize(
    "program",
    [
        *(*ROLLED, raises, shares_a_list, mutates, closure_reads_variable, writes_to_numpy, grows, unbound),
        *(guards_an_endless_loop, changes_what_it_made, changes_a_class, changes_an_object_in_its_test),
        *(compares_with_false, formats_its_counter, compares_identities, leaves_a_product_to_numpy),
        *(reads_a_value_inside_a_derivative, overflows, takes_a_negative_power),
    ],
)
def test_loop_acts_as_it_does_eagerly(program):
    check(program, (X,), (X * 20,), (X / 100,))
    if program in ROLLED:
        assert any("while" in cluster.primitives for cluster in clusters(program, X))


def test_costly_branch_is_left_to_python():
    def f(x, matrix):
        for step in range(20):
            x = jnp.sin(x)
            if x[0] > 0 and step == 15:
                x = x + (matrix @ matrix).mean()
        return x

    loops = [each.primitives for each in clusters(f, X, jnp.eye(128)) if "while" in each.primitives]
    assert loops
    assert not any("dot_general" in names[names.index("while") :] for names in loops)
    check(f, (X, jnp.eye(128)))


def test_python_floats_are_exact():
    wrapper = best_effort(counters)
    assert [wrapper(X)[2] for _ in range(3)] == [counters(X)[2]] * 3


def test_loop_sees_changes_to_what_it_reads():
    limits = {"tolerance": 0.1}

    def f(x, rate):
        steps = 0
        while x.sum() > limits["tolerance"]:
            x, steps = x * rate, steps + 1
        return steps

    wrapper = best_effort(f)
    for number in range(1, 9):
        limits["tolerance"], rate = 0.1 / number, 0.5 + number / 50
        assert wrapper(X, rate) == f(X, rate)
    assert len(wrapper.compiled) <= 4


def test_long_loop_comes_back_to_python_and_goes_on():
    def f(x):
        for i in range(100_000):
            x = x + i % 2
        return x, i

    assert_same(best_effort(f)(jnp.zeros(2, int)), (jnp.full(2, 50_000, int), 99_999))


def test_loop_with_x64():
    with jax.enable_x64(True):
        check(counters, (jnp.linspace(0.5, 2.0, 4),), tolerance=1e-12)
