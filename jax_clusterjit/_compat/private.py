"""Every import from ``jax._src``."""

import os

import jax
from jax._src import (
    api_util,
    array,
    callback,
    checkify,
    config,
    core,
    dispatch,
    dtypes,
    effects,
    literals,
    pjit,
    sharding_impls,
    source_info_util,
    traceback_util,
    tree_util,
    util,
)
from jax._src import linear_util as lu
from jax._src import mesh as mesh_lib
from jax._src.export import shape_poly
from jax._src.interpreters import ad, batching, mlir, pxla
from jax._src.interpreters import partial_eval as pe
from jax._src.lax import lax, special
from jax._src.lax.control_flow import loops
from jax._src.lib import _jax, jax_jit, lapack
from jax._src.lib.mlir.dialects import func, hlo, sdy
from jax._src.numpy import array_methods, einsum
from jax._src.random import core as random
from jax._src.random import philox2x32, philox4x32, prng, threefry2x32, threefry4x32
from jax._src.state import discharge
from jax._src.state.types import AbstractRef
from jax._src.tree_util import dispatch_registry

JAX_VERSION: tuple[int, ...] = jax.__version_info__[:2]

# Source locations and tracebacks should name the user's lines, not ours.
PACKAGE = os.path.dirname(os.path.dirname(__file__))
source_info_util.register_exclusion(PACKAGE)
traceback_util.register_exclusion(PACKAGE)
