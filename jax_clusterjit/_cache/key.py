"""The key of the compilation cache."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.core
import numpy as np

from jax_clusterjit import _compat
from jax_clusterjit._compat import Call
from jax_clusterjit._ir import fingerprint as structural
from jax_clusterjit._ir.fingerprint import Fingerprint
from jax_clusterjit._options import Options

# Settings that reach only XLA, and so are missing from the context that JAX traces in.
_COMPILER_SETTINGS = [
    name
    for name in (
        "jax_compiler_enable_remat_pass",
        "jax_disable_most_optimizations",
        "jax_exec_time_optimization_effort",
        "jax_memory_fitting_effort",
        "jax_memory_fitting_level",
        "jax_optimization_level",
    )
    if hasattr(jax.config, name)
]
_compiler_settings = operator.attrgetter(*_COMPILER_SETTINGS)
_UNPLACED = (np.ndarray, jax.core.Tracer, jax.core.AbstractValue)


@dataclasses.dataclass(frozen=True, repr=False)
class CacheKey:
    """Everything that decides an executable. Its ``str`` and its hash are the same in every process.

    >>> f = cj.jit(lambda x: x + 1)
    >>> f.cache_key(jnp.ones(3)).diff(f.cache_key(jnp.ones(4)))
    ['program', 'shapes']
    """

    name: str
    program: Fingerprint
    guaranteed_constants: Fingerprint | None
    shapes: tuple[str, ...]
    options: tuple[str, ...]
    config: tuple[str, ...]
    mesh_and_devices: tuple[str, ...]
    session_id: Hashable

    def diff(self, other: CacheKey) -> list[str]:
        """The names of the parts that differ."""
        if not isinstance(other, CacheKey):
            raise TypeError(f"diff compares a CacheKey with another, not with {other!r}.")
        return [part for part in _PARTS if getattr(self, part) != getattr(other, part)]

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        shown = {part: _show(getattr(self, part)) for part in _PARTS}
        shown["config"] = str(structural.fingerprint(self.config))
        return "CacheKey(\n" + "".join(f"  {part}: {text}\n" for part, text in shown.items()) + ")"

    @functools.cached_property
    def _hash(self) -> int:
        digests = (self.program.digest, self.guaranteed_constants and self.guaranteed_constants.digest)
        rest = (self.name, self.options, self.mesh_and_devices, str(self.session_id))
        return hash(structural.fingerprint((digests, rest)))


_PARTS = [field.name for field in dataclasses.fields(CacheKey)]


def fingerprint(name: str, shapes: Iterable[Any]) -> int:
    """An unsigned 64-bit number for a name and a list of shapes, the same in every process.

    >>> cj.fingerprint("layer", [(8, 128)]) == cj.fingerprint("layer", [(8,), (128,)])
    False

    Args:
        name: Any string.
        shapes: Each a sequence of integers, or anything with a ``shape``.
    """
    if not isinstance(name, str):
        raise TypeError(f"fingerprint expects a string as the name, not {name!r}.")
    try:
        sizes = [[int(operator.index(size)) for size in getattr(shape, "shape", shape)] for shape in shapes]
    except TypeError:
        raise TypeError(f"fingerprint expects a list of shapes, such as [(2, 3)], not {shapes!r}.") from None
    return int.from_bytes(structural.fingerprint((str(name), sizes)).digest[:8])


def key_of(call: Call, options: Options, guaranteed_constants: Fingerprint | None = None) -> CacheKey:
    """The key of a traced call."""
    params = call.traced.params
    settings = [f"scatter={options.scatter}", *(["backend=interpreter"] if options.interpreted else [])]
    settings += [f"{name}={value!r}" for name, value in sorted(params["compiler_options_kvs"])]
    settings += ["keep_unused"] if params["keep_unused"] else []
    settings += [f"donate {n}" for n, donated in enumerate(params["donated_invars"]) if donated]
    for name in ("in_shardings", "out_shardings", "in_layouts", "out_layouts"):
        settings += [
            f"{name}[{n}]={_where(value)}" for n, value in enumerate(params[name]) if _is_specified(value)
        ]
    mesh = call.mesh
    devices = [] if mesh.empty else [f"{mesh.abstract_mesh} on {_devices(mesh.devices.flat)}"]
    for number, operand in enumerate(call.operands):
        if (sharding := placement(operand)) is not None:
            layout = getattr(getattr(operand, "format", None), "layout", None)
            is_usual = layout is None or list(layout.major_to_minor) == sorted(layout.major_to_minor)
            devices.append(f"operand {number}: {_where(sharding)}{'' if is_usual else layout}")
    return CacheKey(
        params["name"],
        structural.fingerprint(call.jaxpr),
        guaranteed_constants,
        tuple(map(str, call.jaxpr.in_avals)),
        tuple(settings),
        _config(_compat.trace_context(), _compiler_settings(jax.config)),
        tuple(devices),
        options.session_id,
    )


def placement(operand: Any) -> Any:
    """The sharding to which an operand is committed, or ``None``."""
    if isinstance(operand, _UNPLACED):
        return None
    return getattr(operand, "sharding", None) if getattr(operand, "committed", True) else None


def describe_change(old: CacheKey, new: CacheKey) -> str:
    """One line for each part that differs."""
    lines = []
    for part in new.diff(old):
        before, after = getattr(old, part), getattr(new, part)
        if isinstance(before, tuple) and part != "shapes":
            before, after = _without(before, after), _without(after, before)
        same_text = " (another callback or derivative rule)" if _show(before) == _show(after) else ""
        lines.append(f"  {part}: {_show(before)} -> {_show(after)}{same_text}")
    return "\n".join(lines)


@functools.lru_cache(maxsize=64)
def _config(context: tuple[Any, ...], compiler_settings: tuple[Any, ...]) -> tuple[str, ...]:
    names = (*_compat.trace_context_names(), *_COMPILER_SETTINGS)
    values = dict(zip(names, (*context, *compiler_settings), strict=True))
    del values["axis_env_state"]  # The axes that a program uses are named in it.
    return tuple(f"{name}={value}" for name, value in sorted(values.items()))


def _is_specified(value: Any) -> bool:
    return value is not None and not isinstance(value, _compat.UnspecifiedValue)


def _where(value: Any) -> str:
    mesh: Any = getattr(value, "mesh", None)
    is_concrete = isinstance(mesh, jax.sharding.Mesh)
    return f"{value} on {_devices(np.ravel(mesh.devices))}" if is_concrete else str(value)


def _devices(devices: Iterable[Any]) -> str:
    return " ".join(f"{device.platform}:{device.id}" for device in devices)


def _without(texts: Sequence[str], others: Sequence[str]) -> tuple[str, ...]:
    return tuple(text for text in texts if text not in others)


def _show(part: Any) -> str:
    return (", ".join(part) or "default") if isinstance(part, tuple) else str(part)
