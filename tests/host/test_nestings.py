import collections
import random

import jax
import numpy as np
import pytest

import jax_clusterjit as cj
from tests.host import nestings
from tests.host.conftest import WRAPPERS
from tests.host.nestings import Node
from tests.seeds import seeds


def check(nodes, wrapper, x=1.0):
    model, computed, signs = nestings.Model(), [], []
    expected, _ = model.run(nodes, x, 0)
    with cj.Host(timeout=10) as host:
        host.feed("sign", iter(lambda: signs.append(-1) or -1, None))
        result = WRAPPERS[wrapper](nestings.traced(nodes, computed))(np.float32(x), np.int32(0))
        jax.block_until_ready(result)
    records, constants = collections.defaultdict(list), 0
    for device in range(nestings.LANES):
        constants += len(host.drain("constant", device_ordinal=device))
        for record in host.drain("record", device_ordinal=device):
            records[int(record["lane"])].append((int(record["number"]), float(record["x"])))
    assert records == model.records, nodes
    assert (
        collections.Counter(send_constant=constants, recv=len(signs), compute=len(computed)) == model.counts
    ), nodes
    assert result == expected, nodes


@pytest.mark.parametrize("seed", seeds(18))
def test_random_nesting(seed):
    rng = random.Random(seed)
    check(nestings.draw(rng, rng.randint(2, 4)), list(WRAPPERS)[seed % 3], float(rng.randrange(6)))


@pytest.mark.parametrize("wrapper", ["cj.jit", "jax.jit"])
@pytest.mark.parametrize(
    "path",
    [
        "grad scan",
        "grad scan cond",
        "grad scan while",
        "grad checkpoint while",
        "grad checkpoint scan",
        "grad vmap cond custom_rule",
        "vmap while vmap while",
        "vmap cond shard_map",
    ],
)
def test_known_trap(path, wrapper):
    nodes = tuple(Node(kind, 2) for kind in ("send", "send_constant", "recv", "compute"))
    for kind in reversed(path.split()):
        nodes = (Node(kind, 2, nodes),)
    check(nodes, wrapper)
