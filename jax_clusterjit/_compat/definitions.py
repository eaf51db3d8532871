"""Primitives that JAX defines by simpler ones, or by a function on the host."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from jax.extend.core import JaxprEqn, Primitive

from jax_clusterjit._compat.private import (
    JAX_VERSION,
    callback,
    config,
    lax,
    mlir,
    philox2x32,
    philox4x32,
    prng,
    random,
    special,
    threefry2x32,
    threefry4x32,
)


def host_function(eqn: JaxprEqn) -> Callable[..., Any]:
    """What a callback's equation does on the host. The ``impl`` of these two would compile a program."""
    direct = {"pure_callback": callback.pure_callback_impl, "io_callback": callback.io_callback_impl}
    return functools.partial(direct.get(eqn.primitive.name, eqn.primitive.impl), **eqn.params)


def uses_default_generator(eqn: JaxprEqn) -> bool:
    """Whether an equation that seeds, splits or draws from a key means partitionable Threefry."""
    impl = eqn.params.get("impl") or eqn.invars[0].aval.dtype._impl  # pyright: ignore[reportAttributeAccessIssue]
    is_single = eqn.params.get("num_streams", 1) == 1
    with eqn.ctx.manager:
        return impl.name == "threefry2x32" and is_single and config.threefry_partitionable.value


def lower_as_unrolled_threefry(primitive: Primitive) -> None:
    """Lowers the hash of two words of key and two of counter as JAX does for an accelerator."""
    rounds = functools.partial(threefry2x32._threefry2x32_lowering, use_rolled_loops=False)
    mlir.register_lowering(primitive, mlir.lower_fun(rounds))


def definition(eqn: JaxprEqn) -> Callable[..., Any] | None:
    """For a primitive that JAX itself defines by simpler ones, that definition as a JAX function."""
    define = _DEFINITIONS.get(eqn.primitive.name)
    return define and define(eqn, [atom.aval for atom in (*eqn.invars, *eqn.outvars)])


def _on_key_data(function: Callable[..., Any], impl: Any = None) -> Callable[..., Any]:
    """``function`` takes the data of keys, and returns such data if it has an ``impl``."""

    def on_keys(keys: Any, *rest: Any) -> Any:
        result = function(prng.random_unwrap(keys), *rest)
        return prng.random_wrap(result, impl=impl) if impl else result

    return on_keys


def _seed(eqn: JaxprEqn, _: Any) -> Any:
    return lambda seeds: prng.random_wrap(prng.random_seed_impl_base(seeds, **eqn.params), **eqn.params)


def _split(eqn: JaxprEqn, avals: Any) -> Any:
    impl, rank, shape = avals[0].dtype._impl, avals[0].ndim, eqn.params["shape"]
    return _on_key_data(lambda words: prng.random_split_impl_base(impl, words, rank, shape=shape), impl)


def _fold_in(_: JaxprEqn, avals: Any) -> Any:
    impl = avals[0].dtype._impl
    return _on_key_data(
        lambda words, data: prng.random_fold_in_impl_base(impl, words, data, avals[0].shape), impl
    )


def _bits(eqn: JaxprEqn, avals: Any) -> Any:
    draw = getattr(prng, f"{eqn.primitive.name}_impl_base")
    params = {name: value for name, value in eqn.params.items() if name != "out_sharding"}
    return _on_key_data(lambda words: draw(avals[0].dtype._impl, words, avals[0].ndim, **params))


def _sampler(eqn: JaxprEqn, avals: Any) -> Any:
    sampling: Any = random
    params = {name: value for name, value in eqn.params.items() if name != "out_sharding"}
    if JAX_VERSION < (0, 12):
        return lambda key, a: sampling._gamma_impl(key, a, use_vmap=True, **params)
    return _on_key_data(getattr(sampling, f"_{eqn.primitive.name}_decomp")(*avals, **params))


_DEFINITIONS: dict[str, Callable[[JaxprEqn, Any], Callable[..., Any]]] = {
    "call_hi_primitive": lambda eqn, _: functools.partial(eqn.primitive.to_lojax, **eqn.params),
    "igamma_grad_a": lambda *_: special._up_and_broadcast(special.igamma_grad_a_impl),
    "philox2x32": lambda *_: philox2x32._philox2x32_lowering,
    "philox4x32": lambda *_: philox4x32._philox4x32_lowering,
    "ragged_dot_general": lambda eqn, _: lambda *xs: lax._ragged_dot_general_impl(*xs, **eqn.params),
    "random_bits": _bits,
    "random_fold_in": _fold_in,
    "random_gamma": _sampler,
    "random_gamma_grad": lambda *_: special.random_gamma_grad,
    "random_poisson": _sampler,
    "random_seed": _seed,
    "random_split": _split,
    "raw_bits": _bits,
    "threefry4x32": lambda *_: threefry4x32._threefry4x32_lowering,
}
