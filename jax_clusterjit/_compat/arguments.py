"""The options and arguments of a ``jax.jit`` function."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from jax_clusterjit._compat.private import (
    _jax,
    api_util,
    jax_jit,
    pjit,
    tree_util,
    util,
)

wraps: Any = util.wraps
PjitFunction: Any = _jax.PjitFunction


def jit_info(jitted: Any) -> pjit.PjitInfo:
    """The options of a ``jax.jit`` function, with numbers and names of arguments both filled in."""
    return jitted._jit_info


def resolve_arguments(jitted: Any, numbers: Any, names: Any, option: str) -> tuple[Any, Any]:
    """Checks ``{option}_argnums`` and ``{option}_argnames``, and completes each from the other."""
    try:
        numbers = () if numbers is None else api_util._ensure_index_tuple(numbers)
        names = () if names is None else api_util._ensure_str_tuple(names)
    except TypeError:
        message = (
            f"{option}_argnums takes integers and {option}_argnames strings, not {numbers!r} and {names!r}."
        )
        raise TypeError(message) from None
    if (signature := jit_info(jitted).fun_signature) is None:
        return numbers, names
    api_util._validate_argnums(signature, numbers, f"{option}_argnums")
    api_util._validate_argnames(signature, names, f"{option}_argnames")
    more_numbers, _ = api_util.infer_argnums_and_argnames(signature, None, names)
    _, more_names = api_util.infer_argnums_and_argnames(signature, numbers, None)
    return (*numbers, *more_numbers), (*names, *more_names)


def parse_arguments(jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Hashable, list[Any]]:
    """The structure and static values of a call's arguments, and its operands."""
    info = jitted._jit_info
    names, values = tuple(kwargs), tuple(kwargs.values())
    return jax_jit.parse_arguments(
        args, values, names, info.static_argnums, info.static_argnames, tree_util.tracing_registry
    )


def operands_by_argument(
    jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[int | str, range]:
    """The numbers of the operands that each argument, by its position or keyword, is flattened to."""
    info, ranges, count = jitted._jit_info, {}, 0
    static = {
        *(number % len(args) for number in info.static_argnums if -len(args) <= number < len(args)),
        *info.static_argnames,
    }
    for where, value in (*enumerate(args), *((name, kwargs[name]) for name in sorted(kwargs))):
        if where not in static:
            ranges[where] = range(count, count := count + len(tree_util.tracing_registry.flatten(value)[0]))
    return ranges


def only_compiles(jitted: Any) -> bool:
    """Whether a ``jax.jit`` function neither donates, places nor passes options to the compiler."""
    info = jitted._jit_info
    shardings = (*info.in_shardings_leaves, *info.out_shardings_leaves)
    return (
        not (info.donate_argnums or info.donate_argnames or info.compiler_options_kvs)
        and info.device is None
        and info.backend is None
        and all(isinstance(sharding, pjit.UnspecifiedValue) for sharding in shardings)
    )
