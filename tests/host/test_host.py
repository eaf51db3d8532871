"""The methods of `Host`, and which Host a transfer reaches."""

import concurrent.futures
import contextvars
import itertools
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_clusterjit as cj


def count_to(n, dynamic_key=None, start=0):
    lax.fori_loop(start, n, lambda i, _: cj.send_to_host("i", i, dynamic_key=dynamic_key), None)


def test_request_and_answer(wrap, host):
    def step(_, x):
        cj.send_to_host("request", x)
        return cj.recv_from_host("answer", x)

    call = host.launch(wrap(lambda x: lax.fori_loop(0, 5, step, x)), x=1)
    for _ in range(5):
        host.send("answer", 2 * host.recv("request"))
    assert call.result() == 32


def test_on_recv_may_answer(jit, host):
    host.on_recv("request", lambda x: host.send("answer", jnp.square(x)))
    ask = jit(lambda x: (cj.send_to_host("request", x), cj.recv_from_host("answer", x))[1])
    assert ask(3) == 9


def test_order_holds_across_all_ways_to_send(host):
    def send(i):
        cj.send_to_host("i", i)

    slow = jax.jit(lambda i: i + (jnp.ones((200, 200)) @ jnp.ones((200, 200)) < 0).sum())
    ways = [send, cj.jit(send), jax.jit(send), cj.jit(lambda i: count_to(i + 1, start=i))]
    for i, way in enumerate(itertools.chain.from_iterable(itertools.product(ways, repeat=2))):
        way(slow(i))
    jax.effects_barrier()
    assert host.drain("i") == list(range(32))


def test_every_listener_sees_every_record_by_the_end_of_the_block(jit):
    first, second = [], []
    with cj.Host() as host:
        jit(count_to)(3)
        host.on_recv("i", lambda i: (time.sleep(0.001), first.append(int(i)), i.fill(-1)))
        jit(lambda: count_to(40, start=3))()
    with cj.Host() as host:
        host.on_recv("i", lambda i: i.fill(-1))
        host.on_recv("i", second.append)
        jit(count_to)(40)
    assert first == second == list(range(40))
    assert host.drain("i") == []


def test_a_slow_listener_does_not_hold_up_the_device(jit):
    release, seen = threading.Event(), []
    with cj.Host() as host:
        host.on_recv("i", lambda i: seen.append(release.wait(20)))
        jax.block_until_ready(jit(lambda n: (count_to(n), n)[1])(2000))
        release.set()
    assert seen == [True] * 2000


def test_a_listener_hears_a_call_that_only_sends(host):
    heard = threading.Event()
    host.on_recv("i", lambda _: heard.set())
    cj.jit(lambda i: cj.send_to_host("i", i))(1)
    assert heard.wait(20)


def test_a_feed_is_not_read_ahead_and_sent_values_go_first(jit, host):
    numbers = itertools.count()
    host.feed("n", numbers)
    host.send("n", 100)
    take = jit(lambda: lax.scan(lambda *_: (None, cj.recv_from_host("n", 0)), None, length=4)[1])
    assert take().tolist() == [100, 0, 1, 2]
    assert next(numbers) == 3


def test_an_unused_receive_still_happens(wrap, host):
    host.feed("n", numbers := itertools.count())
    jax.block_until_ready(wrap(lambda: (cj.recv_from_host("n", 0), jnp.zeros(()))[1])())
    assert next(numbers) == 1


def test_user_functions_run_in_the_callers_context():
    name, seen = contextvars.ContextVar("name"), []

    def look(*_):
        seen.append((name.get(None), jnp.asarray(2**40).dtype))
        return 0

    def program():
        cj.send_to_host("out", cj.host_compute(look, 0) + cj.recv_from_host("in", 0))

    name.set("caller")
    with jax.enable_x64(True), cj.Host() as host:
        host.on_recv("out", look)
        host.feed("in", iter(look, None))
        host.launch(lambda: (look(), cj.jit(program)())).result()
    assert seen == [("caller", np.int64)] * 4


def test_host_compute_needs_no_host_and_may_use_jax(wrap):
    inner = cj.jit(lambda x: cj.host_compute(np.negative, x, x))
    outer = wrap(lambda x: cj.host_compute(lambda x: inner(jnp.sort(x)), x, x))
    assert outer(jnp.array([2, 1])).tolist() == [-1, -2]


def test_progress_counts_records_and_shows_scalars(capsys):
    def step(i, _):
        cj.send_to_host("train", {"loss": 0.5 * i, "sub": {"step": i}, "weights": jnp.ones(3)})

    with cj.Host() as host:
        host.progress("train", total=12)
        cj.jit(lambda: lax.fori_loop(0, 12, step, None))()
    last = capsys.readouterr().err.split("\r")[-1]
    assert "12/12" in last and "loss=5.5" in last and "sub.step=11" in last and "weights" not in last


def test_records_can_be_read_after_the_block(wrap):
    with cj.Host() as host:
        wrap(count_to)(3)
    assert (host.recv("i"), host.drain("i")) == (0, [1, 2])
    with pytest.raises(RuntimeError, match="closed"):
        host.recv("i")


@pytest.mark.parametrize("program", [lambda x: cj.send_to_host("i", x), lambda x: count_to(x + 1, start=x)])
def test_hosts_in_threads_share_one_executable(program):
    traces, together = [], threading.Barrier(4)
    shared = cj.jit(lambda x: (traces.append(x), program(x))[1])
    with cj.Host():
        shared(0)

    def work(base):
        with cj.Host() as host:
            together.wait()
            for i in range(100):
                shared(base + i)
            together.wait()
        return host.drain("i")

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(0, 4000, 1000)))
    assert results == [list(range(base, base + 100)) for base in range(0, 4000, 1000)]
    assert len(traces) == 1


@pytest.mark.parametrize(
    "transform",
    [lambda f: f, jax.grad, lambda f: lambda x: jax.vmap(f)(x[None]), lambda f: cj.jit(jax.grad(f))],
)
def test_the_innermost_host_gets_the_records(transform):
    inner = jax.jit(lambda x: cj.send_to_host("x", x))
    call = transform(cj.jit(lambda x: (inner(x), x)[1]))
    with cj.Host() as outer:
        call(jnp.float32(1))
        with cj.Host() as nested:
            call(jnp.float32(2))
        call(jnp.float32(3))
    assert (outer.drain("x"), nested.drain("x")) == ([1, 3], [2])


def test_dynamic_keys_pick_hosts(wrap):
    with cj.Host() as first, cj.Host() as second:
        wrap(count_to)(2, first.dynamic_key)
        wrap(lambda key: cj.send_to_host("i", 7, dynamic_key=key))(first.dynamic_key)
        wrap(jax.vmap(count_to))(jnp.array([1, 3]), jnp.stack([first.dynamic_key, second.dynamic_key]))
    assert (first.drain("i"), second.drain("i")) == ([0, 1, 7, 0], [0, 1, 2])


def test_another_jit_needs_a_dynamic_key_among_several_hosts():
    call = jax.jit(cj.jit(count_to))
    with cj.Host() as only:
        call(1)
    with pytest.raises(RuntimeError, match="several open Hosts"), cj.Host(), cj.Host():
        call(1)
    assert only.drain("i") == [0]


@pytest.mark.parametrize(
    ("use", "error"),
    [
        (lambda _: cj.Host(timeout=-1), ValueError),
        (lambda _: cj.Host(timeout=float("nan")), ValueError),
        (lambda _: cj.Host(max_unread_bytes=0), ValueError),
        (lambda host: host.__enter__(), RuntimeError),
        (lambda host: host.feed("k", 3), TypeError),
        (lambda host: host.on_recv("k", 3), TypeError),
        (lambda host: host.drain(3), TypeError),
        (lambda host: (host.on_recv("k", print), host.recv("k")), RuntimeError),
    ],
)
def test_misuse(host, use, error):
    with pytest.raises(error):
        use(host)


def test_a_listener_may_answer_after_the_last_call():
    with cj.Host() as host:
        host.on_recv("i", lambda i: (time.sleep(0.01), host.send("stop", False)))
        cj.jit(count_to)(5)
    assert host.drain("i") == []


@pytest.mark.parametrize("devices", [1, 2])
def test_user_functions_may_do_heavy_work_in_jax(jit, devices):
    square = jax.jit(lambda x: x @ x)

    def heavy(*_):
        return np.asarray(square(square(jnp.ones((200, 200)))))[0, 0]

    def body(x):
        cj.send_to_host("request", lax.axis_index("d"))
        return (
            x[:1, 0]
            + cj.host_compute(heavy, 0.0)
            + cj.recv_from_host("fed", 0.0)
            + cj.recv_from_host("answer", 0.0)
        )

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:devices], "d")
    program = jit(jax.shard_map(body, mesh=mesh, in_specs=jax.P(), out_specs=jax.P("d")))
    with cj.Host(timeout=20) as host:
        host.feed("fed", iter(heavy, None))
        host.on_recv("request", lambda device: host.send("answer", heavy(), device_ordinal=int(device)))
        for _ in range(3):  # The operand is not ready yet, which moves the call to another thread.
            assert program(square(square(jnp.zeros((400, 400))))).tolist() == [3 * 200**3] * devices
