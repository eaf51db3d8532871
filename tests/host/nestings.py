"""Random nestings of control flow and transformations, each with a plain Python model of what is due.

A program maps a float ``x`` to a float. Every record carries a number for its lane, since the
records of different lanes interleave.
"""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_clusterjit as cj

LEAVES = ("send", "send", "send_constant", "recv", "compute", "double")
NESTS = (
    *("scan", "while", "cond", "vmap") * 2,
    *("grad", "grad", "jvp", "checkpoint", "custom_rule", "jax.jit", "cj.jit", "shard_map"),
)
LANES = 2


@dataclasses.dataclass(frozen=True)
class Node:
    kind: str
    number: int
    first: tuple = ()
    second: tuple = ()

    def __repr__(self):
        return self.kind + "".join(str(list(part)) for part in (self.first, self.second) if part)


def draw(rng, depth, is_mapped=False):
    """A sequence of nodes."""
    nodes = [Node(rng.choice(LEAVES), rng.randrange(100)) for _ in range(rng.randint(0 if depth else 1, 2))]
    if depth:
        kind = rng.choice([kind for kind in NESTS if not (is_mapped and kind == "shard_map")])
        is_mapped |= kind == "shard_map"
        second = draw(rng, 0, is_mapped) if kind in ("cond", "while") and rng.random() < 0.6 else ()
        node = Node(kind, rng.randrange(100), draw(rng, depth - 1, is_mapped), second)
        nodes.insert(rng.randint(0, len(nodes)), node)
    return tuple(nodes)


class Model:
    """Runs a program on Python floats. ``run`` returns the result and its derivative."""

    def __init__(self):
        self.records = collections.defaultdict(list)
        self.counts = collections.Counter()

    def run(self, nodes, x, lane):
        slope = 1.0
        for node in nodes:
            x, factor = self._step(node, x, lane)
            slope *= factor
        return x, slope

    def _step(self, node, x, lane):
        match node.kind:
            case "send":
                self.records[lane].append((node.number, x))
            case "send_constant" | "recv" | "compute":
                self.counts[node.kind] += 1
                return {"recv": (-x, -1.0), "compute": (x + x % 3, 1.0)}.get(node.kind, (x, 1.0))
            case "double":
                return 2 * x + 1, 2.0
            case "scan":
                return self.run(node.first * 2, x, lane)
            case "while":
                end = x
                self.run(node.second, end, lane)
                for _ in range(int(x % 3)):
                    end, _ = self.run(node.first, end, lane)
                    self.run(node.second, end, lane)
                return end, 1.0
            case "cond":
                return self.run(node.first if x % 2 else node.second, x, lane)
            case "vmap" | "shard_map":
                lanes = [self.run(node.first, x + i, lane * 3 + i + 1) for i in range(LANES)]
                return tuple(map(sum, zip(*lanes, strict=True)))
            case "grad" | "jvp":
                value, slope = self.run(node.first, x, lane)
                return value + slope, slope
            case _:
                return self.run(node.first, x, lane)
        return x, 1.0


def traced(nodes, computed, mode=None):
    """The program as a JAX function of ``x`` and the lane's number. ``mode`` is the innermost derivative."""

    def program(x, lane):
        for node in nodes:
            x = _apply(node, x, lane, computed, mode)
        return x

    return program


def _apply(node, x, lane, computed, mode):
    inner_mode = "jvp" if "jvp" in (mode, node.kind) else mode
    first, second = (traced(part, computed, inner_mode) for part in (node.first, node.second))
    match node.kind:
        case "send":
            cj.send_to_host("record", {"lane": lane, "number": node.number, "x": x})
        case "send_constant":
            cj.send_to_host("constant", ())
        case "recv":
            return x * cj.recv_from_host("sign", np.float32(0))
        case "compute":
            return x + cj.host_compute(lambda x: computed.append(x) or x % 3, x, x)
        case "double":
            return 2 * x + 1
        case "scan":
            return lax.scan(lambda x, _: (first(x, lane), None), x, length=2)[0]
        case "while":
            start = lax.stop_gradient(x)
            _, end = lax.while_loop(
                lambda carry: (second(carry[1], lane), carry[0] < start % 3)[1],
                lambda carry: (carry[0] + 1, first(carry[1], lane)),
                (0, start),
            )
            return x + (end - start)
        case "cond":
            return lax.cond(x % 2 != 0, first, second, x, lane)
        case "vmap":
            return jax.vmap(first)(x + jnp.arange(LANES), lane * 3 + jnp.arange(LANES) + 1).sum()
        case "shard_map":
            mesh = jax.sharding.Mesh(jax.devices("cpu")[:LANES], "d")
            mapped = jax.shard_map(
                lambda x, lane: first(x[0], lane[0])[None],
                mesh=mesh,
                in_specs=jax.P("d"),
                out_specs=jax.P("d"),
            )
            return mapped(x + jnp.arange(LANES), lane * 3 + jnp.arange(LANES) + 1).sum()
        case "grad":
            value, slope = jax.value_and_grad(first)(x, lane)
            return value + lax.stop_gradient(slope)
        case "jvp":
            value, slope = jax.jvp(lambda x: first(x, lane), (x,), (0 * lax.stop_gradient(x) + 1,))
            return value + lax.stop_gradient(slope)
        case "checkpoint":
            return jax.checkpoint(first)(x, lane)
        case "custom_rule":
            return _with_custom_rule(first, is_forward=mode == "jvp" or node.number % 2)(x, lane)
        case "jax.jit" | "cj.jit":
            return (cj.jit if node.kind == "cj.jit" else jax.jit)(first)(x, lane)
    return x


def _with_custom_rule(fn, is_forward):
    if is_forward:
        ruled = jax.custom_jvp(fn)
        ruled.defjvp(lambda args, tangents: jax.jvp(lambda x: fn(x, args[1]), args[:1], tangents[:1]))
    else:
        ruled = jax.custom_vjp(fn)
        ruled.defvjp(lambda x, lane: jax.vjp(lambda x: fn(x, lane), x), lambda back, g: (*back(g), None))
    return ruled
