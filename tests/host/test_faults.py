"""Each fault ends the call with its own error, loses nothing, and leaves the next call working."""

import contextlib
import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_clusterjit as cj

MESH = jax.sharding.Mesh(np.array(jax.devices("cpu")), "d")
ONE = {"a": np.float32(1)}


class Oops(Exception):
    pass


def oops(*_):
    raise Oops("mine")


def accumulate(x, steps, combine=lambda x: x):
    def step(_, x):
        cj.send_to_host("total", x.max())
        return x + combine(cj.recv_from_host("step", ONE)["a"])

    return lax.fori_loop(0, steps, step, x)


def per_device(combine):
    return jax.shard_map(
        lambda x, n: accumulate(x, n, combine),
        mesh=MESH,
        in_specs=(jax.P("d"), jax.P()),
        out_specs=jax.P("d"),
    )


def partitioned(x, steps):
    return accumulate(lax.with_sharding_constraint(x, jax.NamedSharding(MESH, jax.P("d"))), steps)


FOREVER = 2**31 - 1
FAULTS = {
    "timeout": (None, TimeoutError, r'recv_from_host\("step"\) at test_faults.py:\d+ waited'),
    "exhausted": (lambda: [], RuntimeError, "feed is exhausted"),
    "structure": (lambda: [{"b": np.float32(1)}], TypeError, "structure"),
    "shape": (lambda: [{"a": np.ones(2, "f4")}], ValueError, r"float32\[\] for \['a'\].*float32\[2\]"),
    "dtype": (lambda: [{"a": np.int32(1)}], TypeError, "int32"),
    "exception": (lambda: map(oops, [1]), Oops, "mine"),
}
PLAIN = {cj.jit: cj.jit(accumulate), jax.jit: jax.jit(accumulate)}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_receive(jit, fault):
    feed, error, message = FAULTS[fault]
    with pytest.raises(error, match=message), cj.Host(timeout=0.05) as host:
        for _ in range(2):
            host.send("step", ONE)
        if feed:
            host.feed("step", feed())
        PLAIN[jit](jnp.zeros(1), FOREVER).block_until_ready()
    assert host.drain("total") == [0, 1, 2]
    with cj.Host() as host:
        host.send("step", ONE)
        assert PLAIN[jit](jnp.zeros(1), 1) == 1


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad, lambda f: lambda x: jax.vmap(f)(x[None])])
def test_the_caller_of_cj_jit_gets_the_exception_itself(transform):
    with pytest.raises(Oops) as caught:
        transform(cj.jit(lambda x: x * cj.host_compute(oops, x, x)))(jnp.float32(1))
    assert caught.traceback[-1].name == "oops"


def test_an_integer_that_does_not_fit_is_refused(host):
    host.feed("n", [np.int64(2**40), 2**40, 1.5, -1])
    for _ in range(4):
        with pytest.raises(TypeError, match="expects the dtype"):
            cj.recv_from_host("n", np.uint32(0) if _ == 3 else 0)


@pytest.mark.parametrize("steps", [2, FOREVER])
@pytest.mark.parametrize(
    "program",
    [per_device(lambda x: x), per_device(lambda x: lax.pmean(x, "d")), partitioned],
    ids=["apart", "collective", "partitioned"],
)
def test_one_of_several_devices_fails(jit, program, steps):
    call, failing = jit(program), 0 if program is partitioned else 5
    with pytest.raises(Oops), cj.Host() as host:
        host.feed("step", iter(lambda: ONE, None))
        host.send("step", ONE, device_ordinal=failing)
        host.feed("step", map(oops, [1]), device_ordinal=failing)
        call(jnp.zeros(8), steps)
        pytest.fail("A result got out.")
    jax.effects_barrier()
    assert host.drain("total", device_ordinal=failing) == [0, 1]
    for device in range(8):
        totals = host.drain("total", device_ordinal=device)
        assert totals == list(range(len(totals)))
    with cj.Host() as host:
        host.feed("step", iter(lambda: ONE, None))
        assert call(jnp.zeros(8), 3).tolist() == [3] * 8


@pytest.mark.parametrize("after", [lambda x: x, jnp.sum], ids=["alone", "before a sum"])
def test_a_device_fails_after_the_others_have_finished(jit, after):
    with pytest.raises(TimeoutError, match="to device 7"), cj.Host(timeout=0.3) as host:
        for device in range(7):
            host.feed("step", iter(lambda: ONE, None), device_ordinal=device)
        jit(lambda x: after(per_device(lambda x: x)(x, 200)))(jnp.zeros(8))
        pytest.fail("A result got out.")
    assert host.drain("total", device_ordinal=7) == [0]


def test_a_listeners_exception_ends_a_running_call(host):
    host.on_recv("i", lambda i: i == 3 and oops())
    with pytest.raises(Oops):
        cj.jit(lambda: lax.fori_loop(0, FOREVER, lambda i, _: cj.send_to_host("i", i), None))()


def test_a_listeners_exception_reaches_the_block(wrap):
    seen = []
    with pytest.raises(Oops), cj.Host() as host:
        host.on_recv("i", lambda i: oops() if i == 1 else seen.append(i))
        wrap(jax.vmap(lambda i: cj.send_to_host("i", i)))(jnp.arange(3))
    assert seen == [0, 2]


def test_closing_the_host_ends_launched_calls(jit):
    endless = jit(lambda: lax.fori_loop(0, FOREVER, lambda i, _: cj.send_to_host("i", i), None))
    for program, args, key in ((endless, (), "i"), (PLAIN[jit], (jnp.zeros(1), 1), "total")):
        with cj.Host() as host:
            call = host.launch(program, *args)
            assert host.recv(key) == 0
        with pytest.raises(RuntimeError, match="closed"):
            call.result(20)
    with pytest.raises(RuntimeError, match="closed"):
        host.send("step", ONE)


@pytest.mark.parametrize("is_in_loop", [False, True])
def test_records_get_out_before_another_callback_fails(host, is_in_loop):
    def check(i):
        return lax.cond(i == 300, lambda: jax.pure_callback(oops, i, i), lambda: i)

    def step(_, i):
        cj.send_to_host("i", i)
        return check(i + 1) if is_in_loop else i + 1

    with pytest.raises(Exception, match="mine"):
        cj.jit(lambda: jax.jit(check)(lax.fori_loop(0, 300 + is_in_loop, step, 0)))()
    assert host.drain("i") == list(range(300))


def test_no_host(wrap):
    with pytest.raises(Exception, match="no open Host"):
        wrap(lambda x: cj.send_to_host("x", x))(1)
    wrap(lambda x: lax.cond(x > 1, lambda: cj.send_to_host("x", x), lambda: None))(1)


def test_a_device_times_out_before_xla_would_end_the_process(monkeypatch):
    monkeypatch.setattr("jax_clusterjit._host.mailbox._COLLECTIVE_SECONDS", 0.1)
    with pytest.raises(TimeoutError, match=r"waited 0.095 s"), cj.Host(timeout=0.1):
        cj.recv_from_host("late", 0.0)


def test_recv_times_out(host):
    with pytest.raises(TimeoutError, match=r'host.recv\("late"\) waited 0.01 s .* device 2'):
        host.recv("late", device_ordinal=2, timeout=0.01)


def fill(size, steps):
    return lax.fori_loop(0, steps, lambda i, _: cj.send_to_host("block", jnp.full(size, i)), None)


@pytest.mark.parametrize("size", [100, 10_000])
def test_at_the_cap_the_sender_waits_and_then_fails(jit, size):
    with pytest.raises(TimeoutError, match=r"block.*unread"), cj.Host(0.05, max_unread_bytes=10**5) as host:
        jit(lambda: fill(size, FOREVER))()
    firsts = [record[0] for record in host.drain("block")]
    assert firsts == list(range(len(firsts))) and 10**4 < len(firsts) * size * 4 < 10**6
    with cj.Host(max_unread_bytes=10**5) as host:
        call = host.launch(jit(lambda: fill(size, 600)))
        assert [host.recv("block")[0] for _ in range(600)] == list(range(600))
        call.result()


def test_calls_that_only_send_respect_the_cap():
    send = cj.jit(lambda i: cj.send_to_host("block", jnp.full(1000, i)))
    with cj.Host(0.05, max_unread_bytes=10**5) as host:
        with pytest.raises(TimeoutError, match="unread"):
            for sent in range(1000):
                send(sent)
        assert [record[0] for record in host.drain("block")] == list(range(sent + 1))
        send(0)


CTRL_C = """
import jax, jax.numpy as jnp, signal, jax_clusterjit as cj
signal.signal(signal.SIGINT, signal.default_int_handler)
jax.config.update("jax_num_cpu_devices", 2)
mesh = jax.sharding.Mesh(jax.devices("cpu"), "d")

def waits():
    cj.send_to_host("started", ())
    return cj.recv_from_host("never", 0.0)

def spins():
    cj.send_to_host("started", ())
    return jax.lax.fori_loop(0, 2**31 - 1, lambda i, x: (cj.send_to_host("i", i), x)[1], 0.0)

def on_devices(f):
    return jax.shard_map(lambda: jax.lax.psum(f(), "d"), mesh=mesh, in_specs=(), out_specs=jax.P())

for program in (jax.jit(waits), *map(cj.jit, (waits, spins, on_devices(waits), on_devices(spins)))):
    try:
        with cj.Host() as host:
            once = iter(["started"])
            host.on_recv("started", lambda _: [print(word, flush=True) for word in once])
            program().block_until_ready()
    except KeyboardInterrupt:
        print("interrupted", flush=True)
with cj.Host() as host:
    host.send("never", 2.0)
    print(cj.jit(waits)())
"""


def test_ctrl_c():
    with contextlib.ExitStack() as stack:
        child = stack.enter_context(
            subprocess.Popen([sys.executable, "-c", CTRL_C], stdout=subprocess.PIPE, text=True)
        )
        stack.callback(child.kill)
        for _ in range(5):
            assert child.stdout.readline() == "started\n"
            time.sleep(0.05)
            start = time.monotonic()
            child.send_signal(signal.SIGINT)
            assert child.stdout.readline() == "interrupted\n"
            assert time.monotonic() - start < 30  # Half of the Host's timeout.
        assert (child.stdout.read(), child.wait(30)) == ("2.0\n", 0)
