import jax
import numpy as np
import pytest

import jax_clusterjit as cj
from tests import scale
from tests.processes import run_pair


@pytest.mark.parametrize("check", [scale.check_stencils, scale.check_training])
def test_on_eight_devices(check):
    assert jax.device_count("cpu") == 8
    check()


def test_on_two_processes():
    assert len(run_pair("-m", "tests.scale")) == 2


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("mode", ["auto", "simple", "all"])
def test_programs_lower_for_accelerators(platform, mode):
    grid, rows = np.ones((512, 256), np.float32), np.arange(8)
    mapped = jax.shard_map(
        scale.relax_with_halos, mesh=scale.mesh(), in_specs=scale.ROWS, out_specs=scale.ROWS
    )
    for function, args in ((mapped, [grid]), (scale.training(lambda loss: None), [grid, rows])):
        exported = jax.export.export(cj.jit(function, scatter=mode), platforms=[platform])(*args)
        assert exported.platforms == (platform,)
        assert mode != "all" or "stablehlo.scatter" not in exported.mlir_module()
