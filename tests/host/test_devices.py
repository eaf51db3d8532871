"""Several devices, and several processes."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jax_clusterjit as cj
from tests.processes import run_pair
from tests.scale import collectives

DEVICES = np.array(jax.devices("cpu"))
MESHES = {
    "line": jax.sharding.Mesh(DEVICES, "a"),
    "reversed grid": jax.sharding.Mesh(DEVICES[::-1].reshape(2, 4), ("a", "b")),
    "explicit": jax.make_mesh(
        (8,), ("a",), axis_types=(jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    ),
}


def mapped(fn, mesh, **options):
    return jax.shard_map(fn, mesh=mesh, in_specs=P(mesh.axis_names), out_specs=P(mesh.axis_names), **options)


def spread(mesh, size=8):
    return jax.device_put(np.arange(size, dtype=np.int32), jax.NamedSharding(mesh, P(mesh.axis_names)))


@pytest.mark.parametrize("name", MESHES)
def test_each_device_has_its_own_channels(wrap, host, name):
    def body(x):
        cj.send_to_host("x", x[0])
        return x + cj.recv_from_host("y", x)

    for device in range(8):
        host.send("y", np.array([10 * device]), device_ordinal=device)
    with jax.set_mesh(MESHES[name]):
        result = wrap(mapped(body, MESHES[name], check_vma=name != "line"))(spread(MESHES[name]))
    assert result.tolist() == list(range(0, 88, 11))
    assert [host.drain("x", device_ordinal=device) for device in range(8)] == [
        [device] for device in range(8)
    ]


def test_device_ordinal_picks_one_device(jit, host):
    def body(x):
        cj.send_to_host("x", x[0], device_ordinal=3)
        return cj.recv_from_host("y", x, device_ordinal=6)

    host.send("y", np.array([5]), device_ordinal=6)
    assert jit(mapped(body, MESHES["line"]))(jnp.arange(8)).tolist() == [0] * 6 + [5, 0]
    assert [host.drain("x", device_ordinal=device) for device in range(8)] == [[]] * 3 + [[3]] + [[]] * 4
    with pytest.raises(ValueError, match="runs on 8 devices"):
        jit(mapped(lambda x: (cj.send_to_host("x", x, device_ordinal=8), x)[1], MESHES["line"]))(
            jnp.arange(8)
        )


def test_devices_do_not_wait_for_each_other(jit, host):
    def body(x):
        lax.fori_loop(0, x[0], lambda i, _: cj.send_to_host("count", i), None)
        cj.send_to_host("echo", cj.recv_from_host("ping", 0))
        return x

    call = host.launch(jit(mapped(body, MESHES["line"])), jnp.arange(8))
    for device in range(8):
        host.send("ping", device, device_ordinal=device)
        assert host.recv("echo", device_ordinal=device) == device
        assert host.drain("count", device_ordinal=device) == list(range(device))
    call.result()


def test_order_holds_into_and_out_of_shard_map(jit, host):
    def step(i, x):
        cj.send_to_host("i", 3 * i)
        x = mapped(lambda x: (cj.send_to_host("i", 3 * i + 1), x)[1], MESHES["line"])(x)
        cj.send_to_host("i", 3 * i + 2)
        return x

    jit(lambda x: lax.fori_loop(0, 5, step, x))(jnp.arange(8)).block_until_ready()
    assert (host.drain("i"), host.drain("i", device_ordinal=7)) == (list(range(15)), [1, 4, 7, 10, 13])


@pytest.mark.parametrize("name", ["line", "explicit"])
def test_a_partitioned_array_is_one_record(wrap, host, name):
    def swap(x):
        cj.send_to_host("x", x)
        jax.vmap(lambda x: cj.send_to_host("lane", x + cj.recv_from_host("lane", x)))(x)
        return lax.scan(lambda x, _: (cj.recv_from_host("x", x), None), x, length=1)[0] + x

    host.send("x", np.full(16, 100))
    host.feed("lane", range(16))
    with jax.set_mesh(None if wrap is cj.jit else MESHES[name]):
        x = spread(MESHES[name], 16)
        result = wrap(swap)(x)
    assert result.tolist() == list(range(100, 116)) and result.sharding.is_equivalent_to(x.sharding, 1)
    assert [record.tolist() for record in host.drain("x")] == [list(range(16))]
    assert host.drain("lane") == list(range(0, 32, 2))


@pytest.mark.parametrize("name", ["reversed grid", "explicit"])
def test_a_long_partitioned_loop_logs_split_values(host, name):
    """Each device flushes at its own pace, between the collectives of the steps."""

    def step(_, x):
        cj.send_to_host("x", x)
        return x + x.max() - x.min() - 14

    cj.jit(lambda x: lax.fori_loop(0, 300, step, x))(spread(MESHES[name], 16))
    np.testing.assert_array_equal(host.drain("x"), np.arange(300)[:, None] + np.arange(16))


def test_a_partitioned_receive_is_exact_and_one_collective(jit, host):
    value = [np.float32([-0.0, np.nan]), np.array([True, False, True]), np.complex64(1j), np.zeros(0, "i2")]
    program, x = jit(lambda x: (x, cj.recv_from_host("value", value))), spread(MESHES["line"])
    host.send("value", value)
    for got, want in zip(program(x)[1], value, strict=True):
        assert {np.asarray(shard.data).tobytes() for shard in got.addressable_shards} == {want.tobytes()}
    assert collectives(program, x) == {"all-reduce": 1}


def test_a_failed_send_stops_a_partitioned_loop(jit):
    def step(_, x):
        cj.send_to_host("peak", x.max())
        return x + 1

    with pytest.raises(ZeroDivisionError), cj.Host() as host:
        host.on_recv("peak", lambda peak: 1 // (int(peak) - 10))
        jit(lambda x: lax.fori_loop(0, 2**31 - 1, step, x))(spread(MESHES["line"]))
        pytest.fail("A result got out.")


@pytest.mark.parametrize("options", [{}, {"guaranteed_const_argnums": 0}])
@pytest.mark.parametrize("transfer", [cj.send_to_host, cj.recv_from_host])
def test_one_function_serves_two_meshes_of_one_shape(host, transfer, options, always_hoist):
    program = cj.jit(lambda x: (transfer("x", x[0]), jnp.exp(x))[1], **options)
    host.feed("x", [0.0] * 3)
    for devices in (DEVICES[:2], DEVICES[2:4], DEVICES[:2]):
        with jax.set_mesh(jax.sharding.Mesh(devices, "a")):
            assert program(np.ones(2, np.float32)).devices() == set(devices)


def test_another_callback_may_run_on_each_device(host):
    def step(_, carry):
        cj.send_to_host("x", carry[0][0])
        return carry[0] + 1, jax.pure_callback(np.negative, carry[1], carry[1])

    cj.jit(mapped(lambda x: lax.fori_loop(0, 2, step, (x, jnp.int32(1)))[0], MESHES["line"]))(jnp.arange(8))
    assert host.drain("x", device_ordinal=3) == [3, 4]


TWO_PROCESSES = """
import json, sys, jax, numpy as np, jax_clusterjit as cj
jax.config.update("jax_num_cpu_devices", 2)
me, address = int(sys.argv[1]), sys.argv[2]
jax.distributed.initialize(
    address, 2, me, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
mesh = jax.sharding.Mesh(jax.devices("cpu"), "d")

def body(x):
    def step(_, x):
        cj.send_to_host("x", x[0])
        return x + jax.lax.psum(cj.recv_from_host("y", 0), "d")
    return jax.lax.fori_loop(0, 2, step, x)

def program(x):
    x = jax.shard_map(body, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))(x)
    cj.send_to_host("sum", x.sum())
    return x

x = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("d")), np.arange(2) + 2 * me)
seen = []
for jit in (cj.jit, jax.jit):
    with cj.Host() as host:
        host.feed("y", [me + 1] * 4)
        jit(program)(x).block_until_ready()
        jit(lambda x: cj.send_to_host("sum", x))(-1)
    by_device = [list(map(int, host.drain("x", device_ordinal=d))) for d in range(4)]
    seen.append([by_device, list(map(int, host.drain("sum")))])
try:
    with cj.Host() as host:
        host.feed("none", [])
        cj.jit(lambda x: x + cj.recv_from_host("none", 0))(x)
except RuntimeError as error:
    print(error)
print(json.dumps(seen))
"""


def test_two_processes_each_serve_their_own_devices():
    outputs = run_pair("-c", TWO_PROCESSES)
    assert "feed is exhausted" in outputs[0] and "failed in another process" in outputs[1]
    seen = [json.loads(printed.splitlines()[-1]) for printed in outputs]
    assert seen[0] == [[[[0, 6], [1, 7], [], []], [54, -1]]] * 2
    assert seen[1] == [[[[], [], [2, 8], [3, 9]], [-1]]] * 2
