import functools
import os
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jax_clusterjit as cj

X = np.linspace(1, 2, 6, dtype=np.float32)


def key(function, *args, **options):
    return cj.jit(lambda *xs: function(*xs), **options).cache_key(*args or (X,))


def table(value):
    values = np.zeros(5000, np.float32)
    values[2500] = value
    return values


def with_slope(slope):
    f = jax.custom_jvp(lambda x: x)
    f.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
    return f


@functools.partial(jax.custom_vjp, nondiff_argnums=[0])
def scale_gradient(scale, x):
    return x


scale_gradient.defvjp(lambda scale, x: (x, None), lambda scale, _, ct: (scale * ct,))

# Each makes a step of a program from one detail, which has several values.
DETAILS = [
    (lambda c: lambda x: x * c, [0.0, -0.0, 1.0, 1.0000001, np.nan, np.float32(3), np.array(4, np.float32)]),
    (lambda c: lambda x: x + jnp.sum(table(c)), [1, 2]),
    (lambda t: lambda x: x + t.sum(), [jnp.asarray(table(1)), jnp.asarray(table(2))]),
    (lambda k: lambda x: x + jax.random.normal(k), [jax.random.key(1), jax.random.key(2)]),
    (lambda c: lambda x: jax.jit(lambda y: y + table(c)[2500:2506])(x), [1, 2]),
    (lambda f: lambda x: f(x), [jnp.sin, jnp.cos, jax.nn.relu, lambda x: x - 2 * x, lambda x: 2 * x - x]),
    (lambda d: lambda x: x.astype(d).astype(x.dtype), [jnp.float16, jnp.bfloat16, jnp.int8, jnp.uint8]),
    (lambda p: lambda x: x * jnp.dot(x, x, precision=p), [None, "high", "highest"]),
    (lambda m: lambda x: x.at[jnp.arange(9)].add(1, mode=m), ["clip", "drop"]),
    (lambda r: lambda x: lax.scan(lambda c, y: (c + y, c), 0.0, x, reverse=r)[1], [False, True]),
    (lambda c: lambda x: lax.cond(x[0] > 0, lambda: x, lambda: lax.map(lambda y: y + c, x)), [1, 2]),
    (lambda s: lambda x: x + jnp.searchsorted(x, x, side=s), ["left", "right"]),
    (lambda s: lambda x: cj.scope(s)(jnp.exp)(x), ["a", "b"]),
    (lambda f: lambda x: jax.pure_callback(f, x, x), [np.sin, np.cos, lambda x: x, lambda x: -x]),
    (lambda f: lambda x: jax.debug.callback(f, x) or x, [[].append, [].append]),
    (lambda s: lambda x: jax.debug.callback(functools.partial(list.append, s), x) or x, [[], []]),
    (lambda t: lambda x: jax.debug.print(t, x) or x, ["a {}", "b {}"]),
    (lambda f: f, [with_slope(1.0), with_slope(2.0)]),
    (lambda s: lambda x: scale_gradient(s, x), [1.0, 2.0]),
]


def program(choices):
    steps = [DETAILS[kind][0](DETAILS[kind][1][value % len(DETAILS[kind][1])]) for kind, value in choices]
    return lambda x: functools.reduce(lambda y, step: step(y), steps, x)


CHOICES = st.lists(st.tuples(st.integers(0, len(DETAILS) - 1), st.integers(0, 6)), max_size=2)


@pytest.mark.parametrize("kind", range(len(DETAILS)))
@settings(max_examples=3)
@given(before=CHOICES, after=CHOICES)
def test_programs_are_equal_only_if_every_detail_is(kind, before, after):
    values = range(len(DETAILS[kind][1]))
    keys = [key(program([*before, (kind, value), *after])) for value in (*values, 0)]
    assert len(set(keys)) == len(values)
    assert keys[-1] == keys[0] and str(keys[-1]) == str(keys[0])
    assert keys[0].diff(keys[1]) == ["program"]


def test_diff_names_the_parts():
    base, device = key(jnp.sin), jax.devices("cpu")[1]
    assert base.diff(key(jnp.sin, jnp.asarray(X))) == base.diff(key(jnp.sin, jax.typeof(X))) == []
    assert base.diff(cj.jit(functools.wraps(table)(lambda x: jnp.sin(x))).cache_key(X)) == ["name"]
    assert base.diff(key(jnp.sin, X[:3])) == ["program", "shapes"]
    assert key(jnp.sin, 1.0).diff(key(jnp.sin, np.float32(1))) == ["program", "shapes"]
    assert base.diff(key(jnp.sin, session_id=1)) == ["session_id"]
    assert base.diff(key(jnp.sin, jax.device_put(X, device))) == ["mesh_and_devices"]
    for options in (
        {"scatter": "off"},
        {"donate_argnums": 0},
        {"keep_unused": True},
        {"backend": "interpreter"},
        {"compiler_options": {"xla_cpu_enable_fast_math": True}},
        {"out_shardings": jax.device_put(X, device).sharding},
    ):
        assert base.diff(key(jnp.sin, **options)) == ["options"]
    for setting in (jax.default_matmul_precision("highest"), jax.default_device(device)):
        with setting:
            assert "config" in base.diff(key(jnp.sin))
    one, other = (key(jnp.sin, x, guaranteed_const_argnums=0) for x in (X, X + 1))
    assert one.diff(other) == ["guaranteed_constants"]
    with pytest.raises(TypeError, match="CacheKey"):
        base.diff("key")


def test_meshes_and_shardings():
    keys = []
    for devices in (jax.devices("cpu")[:2], jax.devices("cpu")[1::-1], jax.devices("cpu")[:3]):
        mesh = jax.sharding.Mesh(devices, "i")
        keys += [
            key(jnp.sin, jax.device_put(X, jax.NamedSharding(mesh, spec))) for spec in (jax.P(), jax.P("i"))
        ]
        with jax.set_mesh(mesh):
            keys.append(key(jnp.sin))
    assert len(set(keys)) == len(set(map(str, keys))) == 9


def test_a_key_can_be_pickled():
    base = key(jax.nn.relu)
    assert pickle.loads(pickle.dumps(base)) == base


def test_fingerprint():
    assert cj.fingerprint("f", [(2, 3)]) == cj.fingerprint("f", ([np.int64(2), 3],))
    assert cj.fingerprint("f", [(2, 3)]) == cj.fingerprint("f", [np.ones((2, 3))])
    cases = [("f", [(2, 3)]), ("g", [(2, 3)]), ("f", [(2,), (3,)]), ("f", [(23,)]), ("f", [()]), ("f", [])]
    numbers = {cj.fingerprint(*case) for case in cases}
    assert len(numbers) == len(cases) and all(0 <= number < 2**64 for number in numbers)
    for name, shapes in [("f", (2, 3)), ("f", [(2.5,)]), (None, [])]:
        with pytest.raises(TypeError, match="fingerprint expects"):
            cj.fingerprint(name, shapes)


SCRIPT = """
import sys, jax, jax.numpy as jnp, numpy as np, jax_clusterjit as cj
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition("/")[2]))

def step(x, rows):
    x = jax.nn.relu(x).at[1:-1].add(x[2:]).at[rows].set(x[:3])
    return jax.lax.scan(lambda c, y: (c + y, c), 0.0, x)[1]

def branching(x):
    for _ in range(6):
        x = jnp.sin(x).at[1:].add(x[:-1]) * 2 + 1
    return x if x.sum() > 0 else -x

x, rows = np.ones(9, np.float32), np.array([4, 0, 2])
for options in [{}, {"guaranteed_const_argnums": 1, "dynamic_shapes": ("n", None)}]:
    f = cj.jit(step, **options)
    print(f(x, rows), f.cache_key(x, rows), hash(f.cache_key(x, rows)))
best_effort = cj.jit(branching, must_compile=False)
print([best_effort(jnp.asarray(x)) for _ in range(4)], cj.fingerprint("f", [(2, 3)]), cj.cache_info().entries)
print(events.count("cache_hits"), events.count("cache_misses"))
"""


def test_another_process_has_the_same_keys_and_finds_the_executables_on_disk(tmp_path):
    def run(seed):
        environment = {**os.environ, "PYTHONHASHSEED": seed, "PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-c", SCRIPT, str(tmp_path)]
        *lines, counts = subprocess.check_output(command, env=environment, text=True).splitlines()
        return lines, *map(int, counts.split())

    (first, hits, misses), (second, later_hits, later_misses) = run("1"), run("2")
    assert first == second
    assert int(first[-1].split()[-1]) > 2  # There were clusters too.
    assert (later_hits, later_misses) == (hits + misses, 0)


def test_a_forward_rule_is_part_of_the_key():
    def key(forward):
        function = jax.custom_vjp(abs)
        function.defvjp(forward, max)
        return cj.jit(function).cache_key(1.0)

    assert key(divmod) == key(divmod) != key(pow)
