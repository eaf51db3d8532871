"""The fast path: what it compiles to, and when its records arrive."""

import gc
import itertools
import threading
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_clusterjit as cj
from jax_clusterjit import _compat
from jax_clusterjit._ir import contains
from jax_clusterjit._passes.transfers import buffer_transfers, log, pacing, survey


def count(start, steps):
    return lax.fori_loop(0, steps, lambda _, i: (cj.send_to_host("i", i), i + 1)[1], start)


def branching(i):
    lax.cond(i % 2, lambda: cj.send_to_host("i", i), lambda: jax.jit(lambda: cj.send_to_host("i", i))())
    return i + 1


def test_sends_outside_loops_become_an_output():
    buffered = buffer_transfers(jax.make_jaxpr(jax.vmap(branching))(jnp.arange(3)))
    assert not buffered.jaxpr.effects and not contains(buffered.jaxpr, frozenset({"host_callback"}))


def test_a_call_that_only_sends_stays_in_cpp(host, monkeypatch):
    step = cj.jit(branching)
    i = step(step(jnp.int32(0)))
    monkeypatch.setattr(_compat.Call, "trace", None)
    for _ in range(998):
        i = step(i)
    assert host.drain("i") == list(range(1000))


@pytest.fixture
def flushes(monkeypatch):
    """The number of rows in each flush."""
    sizes, deliver = [], log.deliver
    monkeypatch.setattr(log, "deliver", lambda *args: (sizes.append(len(args[1])), deliver(*args)))
    return sizes


def test_a_loop_sends_in_batches(host, flushes):
    cj.jit(lambda: lax.fori_loop(0, 1000, lambda _, i: count(i, 10), 0))()
    assert host.drain("i") == list(range(10_000)) and len(flushes) < 1000


@pytest.mark.parametrize(("length", "reverse", "unroll"), [(600, False, 1), (130, True, 4), (0, False, 1)])
def test_short_steps_look_at_the_log_once_in_a_stride(host, flushes, length, reverse, unroll):
    def program(log, xs):
        def step(total, x):
            log("total", total)
            return total + x[0].sum(), (total * x[0], jax.random.fold_in(x[1], total))

        total, (ys, keys) = lax.scan(step, 0, xs, reverse=reverse, unroll=unroll)
        return total, ys, jax.random.key_data(keys)

    xs = np.arange(2 * length).reshape(length, 2), jax.random.split(jax.random.key(0), length)
    actual, expected = (
        cj.jit(program, static_argnums=0)(log, xs) for log in (cj.send_to_host, lambda *_: None)
    )
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
    sums = xs[0].sum(1)[:: -1 if reverse else 1]
    assert host.drain("total") == list(sums.cumsum() - sums)
    assert not length or flushes[0] > 1


@pytest.mark.parametrize("lanes", [1, 30, 3000])
@pytest.mark.parametrize("size", [1, 1000])
def test_the_log_is_capped_in_bytes(host, size, lanes):
    def program(i):
        return lax.fori_loop(0, 3, lambda _, i: (cj.send_to_host("x", jnp.full(size, i)), i + lanes)[1], i)

    rows = buffer_transfers(jax.make_jaxpr(jax.vmap(program))(jnp.arange(lanes))).jaxpr.out_avals[-1]
    assert rows.size * 4 <= survey.MAX_LOG_BYTES
    cj.jit(jax.vmap(program))(jnp.arange(lanes))
    assert [x[-1] for x in host.drain("x")] == list(range(3 * lanes))


def test_many_keys_of_many_sizes_keep_their_order(host):
    sizes = {"none": 0, "small": 2, "wide": 3000, "direct": 9000}

    def step(i, _):
        for period, (key, size) in enumerate([*sizes.items()] * 2, 1):
            lax.cond(i % period, lambda: None, lambda k=key, n=size: cj.send_to_host(k, (i, jnp.zeros(n))))

    cj.jit(lambda: lax.fori_loop(0, 400, step, None))()
    for period, key in enumerate(sizes, 1):
        due = [i for i in range(400) for one in (period, period + 4) if i % one == 0]
        assert [i for i, _ in host.drain(key)] == due


def spin(trips, x):
    return lax.while_loop(lambda c: c[0] < trips, lambda c: (c[0] + 1, jnp.sin(c[1])), (0, x))[1]


SLOW_PARTS = {
    "while": lambda is_slow, x: jax.jit(spin)(jnp.where(is_slow, 5000, 0), x),
    "branch": lambda is_slow, x: lax.cond(
        is_slow, lambda: jnp.outer(*[x + jnp.arange(2100)] * 2).max(), lambda: x
    ),
    "callback": lambda is_slow, x: lax.cond(is_slow, lambda: jax.pure_callback(np.copy, x, x), lambda: x),
}


@pytest.mark.parametrize("part", SLOW_PARTS)
def test_steps_that_suddenly_slow_down_report_one_by_one(host, flushes, on_cpu, part):
    def step(i, x):
        cj.send_to_host("i", i)
        return SLOW_PARTS[part](i >= 2000, x) % 1

    cj.jit(lambda x: lax.fori_loop(0, 2010, step, x))(jnp.float32(0))
    assert host.drain("i") == list(range(2010))
    assert flushes[-9:] == [1] * 9 and len(flushes) < 200


def test_a_stride_is_as_long_as_is_safe():
    def stride(work, length=6400, platform="cpu", row=1, size=64):
        scan = lambda x, xs: lax.scan(lambda x, _: (work(x), None), x, xs)  # noqa: E731
        types = (jax.ShapeDtypeStruct(shape, "f") for shape in [(size, size), (length, row)])
        return pacing.stride(jax.make_jaxpr(scan)(*types).eqns[-1], platform, 1000)

    assert (stride(lambda x: x), stride(lambda x: x, 999), stride(lambda x: x, 997)) == (64, 37, 1)
    assert [stride(lambda x: x @ x, platform=name, size=512) for name in ("cpu", "cuda")] == [1, 64]
    assert stride(lambda x: spin(1, x)) == stride(lambda x: x, row=10_000) == stride(abs, size=512) == 1


def test_a_flush_allows_the_work_that_fits_the_interval():
    assert pacing.next_allowance(1600, 0, 2 * pacing.FLUSH_SECONDS) == 800
    assert pacing.next_allowance(1, 1 - pacing.STEP, 1.0) <= pacing.STEP
    assert pacing.next_allowance(1600, 0, 0.0) == pacing.MAX_WORK


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_rare_record_does_not_wait_for_the_end_of_a_long_loop(host, is_inside):
    heard = threading.Event()
    host.on_recv("rare", lambda _: heard.set())

    def step(i):
        if is_inside:
            lax.cond(i == 500, lambda: cj.send_to_host("rare", i), lambda: None)
        return i + 1

    def goes_on(i):
        return (i < 1_000_000) & ~jax.pure_callback(lambda _: np.bool_(heard.is_set()), np.False_, i)

    def program():
        if not is_inside:
            cj.send_to_host("rare", 0)
        return lax.while_loop(goes_on, step, 0)

    assert cj.jit(program)() < 100_000


@pytest.mark.parametrize(("calls", "steps"), [(10, 100_000), (100_000, None)])
def test_endurance(on_cpu, calls, steps):
    """A million records and 100,000 calls, of which the last tenth must not add to the memory."""
    program = cj.jit(branching if steps is None else lambda i: count(i, steps))
    expected, i = itertools.count(), jnp.int32(0)

    def check(record):
        assert record == next(expected)

    with cj.Host(max_unread_bytes=1 << 18) as host:
        host.on_recv("i", check)
        for call in range(calls):
            if call == calls - calls // 10:
                tracemalloc.start()
            i = program(i)
    gc.collect()  # It also empties the free lists, which count as kept.
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert next(expected) == calls * (steps or 1)
    assert kept < 200_000  # Less than the smallest object for each of 10,000 calls.


def test_a_call_makes_no_implicit_transfer_of_its_own(host):
    program, start = cj.jit(lambda i: count(i, 2)), jnp.int32(0)
    with jax.transfer_guard("disallow"):
        program(program(start))
    assert host.drain("i") == [0, 1, 2, 3]
