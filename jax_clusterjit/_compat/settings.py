"""JAX's settings in this thread, and the caches that are keyed by them."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jax_clusterjit._compat.private import (
    JAX_VERSION,
    config,
    core,
    mesh_lib,
    util,
)

weakref_lru_cache: Any = util.weakref_lru_cache
register_cache = util.register_cache
keyed_by_metadata = config.compilation_cache_include_metadata_in_key
trace_context = config.trace_context
trace_context_names = config.trace_context_names
_value_of = operator.attrgetter("value")
# These ask JAX to watch, or not to compile, what runs.
_INSPECTIONS = (
    config.disable_jit,
    config.debug_nans,
    config.debug_infs,
    config.transfer_guard_host_to_device,
    config.transfer_guard_device_to_host,
)
_BESIDE_TRACE_CONTEXT = (core.trace_state_strong_ref, config.default_prng_impl, *_INSPECTIONS)
_SETTINGS = [
    setting
    for module in (config, core, mesh_lib)
    for setting in vars(module).values()
    if isinstance(setting, config.config_ext.Config)
]


def settings_key() -> tuple[Any, ...]:
    """All of JAX's state, in this thread, that can change what an operation does."""
    return trace_context(), *map(_value_of, _BESIDE_TRACE_CONTEXT)


def save_settings() -> list[Any]:
    return [setting.value for setting in _SETTINGS]


@contextlib.contextmanager
def restored_settings(saved: list[Any]) -> Iterator[None]:
    """Goes back to the state at a `save_settings`."""
    with contextlib.ExitStack() as undo:
        for setting, value in zip(_SETTINGS, saved, strict=True):
            if setting.value is not value:
                undo.callback(setting.set_local, setting.swap_local(value))
        yield


def may_defer() -> bool:
    """Whether operations run eagerly now, on one device, with no check that must fire at their line."""
    checks = (config.debug_key_reuse, config.check_static_indices, config.no_tracing)
    error_checks = (
        config.error_checking_behavior_nan,
        config.error_checking_behavior_divide,
        config.error_checking_behavior_oob,
    )
    return (
        core.trace_state_clean()
        and jax.sharding.get_abstract_mesh().empty
        and not config.mesh_context_manager.value
        and not is_inspected()
        and not any(check.value for check in checks)
        and all(check.value == "ignore" for check in error_checks)
    )


def is_inspected() -> bool:
    """Whether a setting asks JAX to watch, or not to compile, what runs."""
    return not {False, None, "allow"}.issuperset(map(_value_of, _INSPECTIONS))


def with_thread_settings(fn: Callable[[], Any], default_device: Any = None) -> Callable[[], Any]:
    """``fn``, to run on any thread as if inside the ``with`` blocks of JAX that this thread is in now."""
    meshes = config if JAX_VERSION < (0, 11) else mesh_lib
    names = ("abstract_mesh_context_manager", "device_context")
    settings = [*config.config_states.values(), *(getattr(meshes, name) for name in names)]
    local = {one: value for one in settings if (value := one.get_local()) is not config.config_ext.unset}
    if default_device:
        local[config.default_device] = default_device

    def call() -> Any:
        previous = [(setting, setting.swap_local(value)) for setting, value in local.items()]
        try:
            return fn()
        finally:
            for setting, value in previous:
                setting.set_local(value)

    return call if local else fn


@contextlib.contextmanager
def neutral_tracing(avals: Sequence[Any]) -> Iterator[None]:
    """Traces library code for values of these types, whatever the user's strictness settings are."""
    meshes = [aval.sharding.mesh for aval in avals if isinstance(aval, core.ShapedArray)]
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        mesh = next((mesh for mesh in meshes if not mesh.empty), mesh)
    # Lowering can happen outside the ``enable_x64`` block in which the program was traced.
    has_x64 = any(str(getattr(aval, "dtype", "")) in _X64_DTYPES for aval in avals)
    with (
        config.enable_x64(has_x64 or config.enable_x64.value),
        config.numpy_rank_promotion("allow"),
        config.numpy_dtype_promotion("standard"),
        config.eager_constant_folding(False),
        jax.sharding.use_abstract_mesh(mesh),
    ):
        yield


_X64_DTYPES = {"int64", "uint64", "float64", "complex128"}
