"""The functions that compiled code calls."""

import operator
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.core
import numpy as np
from jax.extend.core import Primitive

from jax_clusterjit import _compat
from jax_clusterjit._host import directory, wire
from jax_clusterjit._host.layout import Layout, is_key
from jax_clusterjit._host.primitives import compute_p, recv_p, send_p
from jax_clusterjit._host.transfer import Transfer


def send_to_host(key: str, value: Any, *, device_ordinal: int | None = None, dynamic_key: Any = None) -> None:
    """Sends a pytree of arrays to a `Host`, exactly once each time that the program gets here.

    >>> @cj.jit
    ... def double(x):
    ...     cj.send_to_host("input", {"peak": x.max()})
    ...     return 2 * x
    >>> with cj.Host() as host:
    ...     _ = double(jnp.arange(4))
    ...     host.drain("input")
    [{'peak': array(3, dtype=int32)}]

    Args:
        key: Names the channel. One computation uses a key with one structure.
        value: Any pytree of arrays. A typed PRNG key arrives as its key data.
        device_ordinal: Under ``shard_map``, the one device that sends. By default each does.
        dynamic_key: A `Host.dynamic_key`. By default, that of the calling context's Host.
    """
    layout, leaves = _flatten(value, f'send_to_host("{key}")')
    _bind(send_p, check_key(key), leaves, device_ordinal, dynamic_key, sent=layout)


def recv_from_host(key: str, like: Any, *, device_ordinal: int | None = None, dynamic_key: Any = None) -> Any:
    """Waits for the next value that a `Host` sends or feeds. It is a constant to ``grad``.

    >>> add_next = cj.jit(lambda x: x + cj.recv_from_host("numbers", x))
    >>> with cj.Host() as host:
    ...     host.feed("numbers", [10, 20])
    ...     print(add_next(1), add_next(1))
    11 21

    Args:
        key: Names the channel. One computation uses a key with one structure.
        like: A pytree of arrays or ``jax.ShapeDtypeStruct``s, which the value must match.
        device_ordinal: Under ``shard_map``, the one device that receives; the others get zeros.
            By default each receives on its own channel.
        dynamic_key: A `Host.dynamic_key`. By default, that of the calling context's Host.
    """
    layout, finish = _expect(like, f'recv_from_host("{key}")')
    return finish(_bind(recv_p, check_key(key), [], device_ordinal, dynamic_key, received=layout))


def host_compute(fn: Callable[..., Any], like: Any, *args: Any) -> Any:
    """Sends ``args``, calls ``fn`` on them as NumPy arrays, and receives its result. It needs no `Host`.

    >>> median = cj.jit(lambda x: cj.host_compute(np.median, x[0], x))
    >>> median(jnp.array([1.0, 7.0, 2.0]))
    Array(2., dtype=float32)

    Args:
        fn: Runs once each time that the program gets here: under ``vmap``, once for each lane.
        like: A pytree of arrays or ``jax.ShapeDtypeStruct``s, which the result must match.
        *args: Pytrees of arrays.
    """
    if not callable(fn):
        raise TypeError(f"host_compute needs a function first, not {fn!r}.")
    name = getattr(fn, "__name__", type(fn).__name__)
    sent, leaves = _flatten(args, f"host_compute({name})")
    received, finish = _expect(like, f"host_compute({name})")
    return finish(_bind(compute_p, name, leaves, None, None, sent=sent, received=received, fn=fn))


def check_key(key: str) -> str:
    if not isinstance(key, str):
        raise TypeError(f"A key must be a string, not {key!r}.")
    return key


def check_ordinal(ordinal: Any) -> int:
    if isinstance(ordinal, bool) or not isinstance(ordinal, int | np.integer):
        raise TypeError(f"device_ordinal must be a Python integer, not {ordinal!r}.")
    if ordinal < 0:
        raise ValueError(f"device_ordinal must not be negative, but is {ordinal}.")
    return operator.index(ordinal)


def _bind(
    primitive: Primitive, key: str, leaves: list[Any], ordinal: int | None, dynamic_key: Any, **fields: Any
) -> list[Any]:
    transfer = Transfer(
        key,
        source=os.path.basename(_compat.current_line()),
        x64=jax.enable_x64.value,
        device_ordinal=None if ordinal is None else check_ordinal(ordinal),
        has_dynamic_key=dynamic_key is not None,
        **fields,
    )
    if dynamic_key is None:
        dynamic_key = np.uint32(directory.NO_KEY)
    elif (getattr(dynamic_key, "shape", None), getattr(dynamic_key, "dtype", None)) != ((), wire.WORD):
        raise TypeError(f"{transfer} needs a host.dynamic_key, a uint32 scalar, but got {dynamic_key!r}.")
    return primitive.bind(np.True_, dynamic_key, *leaves, transfer=transfer)


def _flatten(value: Any, user: str) -> tuple[Layout, list[Any]]:
    leaves, tree = jax.tree.flatten(value)
    leaves = [jax.random.key_data(leaf) if is_key(leaf) else leaf for leaf in leaves]
    return Layout.of(tree, [_type_of(leaf, user) for leaf in leaves]), leaves


def _expect(like: Any, user: str) -> tuple[Layout, Callable[[list[Any]], Any]]:
    """The layout of ``like``, and the function that makes a value like it from leaves of that layout."""
    leaves, tree = jax.tree.flatten(like)
    types = [_type_of(leaf, user) for leaf in leaves]

    def restore(leaf: Any, wanted: Any) -> Any:
        if is_key(wanted):
            leaf = jax.random.wrap_key_data(leaf, dtype=wanted.dtype)
        return jax.reshard(leaf, wanted.sharding) if wanted.sharding.mesh.explicit_axes else leaf

    plain = [jax.eval_shape(jax.random.key_data, one) if is_key(one) else one for one in types]
    return Layout.of(tree, plain), lambda results: tree.unflatten(map(restore, results, types))


def _type_of(leaf: Any, user: str) -> Any:
    try:
        described: Any = jax.typeof(leaf)
    except TypeError:
        described = None
    if type(described) is not jax.core.ShapedArray or described.dtype == jax.dtypes.float0:
        raise TypeError(f"{user} takes pytrees of arrays, but one leaf is {leaf!r}.")
    return described
