"""Rewrites the calls of a function that has no source, as far as that can be done in place.

The instructions that load a global to call it, such as ``jnp.tanh``, are followed by room for the
interpreter's caches. That is enough for other instructions, so no jump, line or handler has to move.
"""

import dis
import sys
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_clusterjit._compat import PjitFunction

# None of these has an operator, so a value of one that starts a call's expression is the function itself.
_FUNCTIONS = (
    types.FunctionType,
    types.MethodType,
    PjitFunction,
    jnp.ufunc,
    jax.custom_jvp,
    type(jnp.float32),
)


class _Load:
    """``~load`` is the value of a global, or of its attribute, in the form in which it should be called."""

    def __init__(self, callee: Callable[[Any], Any], chain: list[str]) -> None:
        self._callee = callee
        self._name, *self._attributes = chain

    def __invert__(self) -> Any:
        frame, name = sys._getframe(1), self._name
        namespace = frame.f_globals if name in frame.f_globals else frame.f_builtins
        if name not in namespace:
            raise NameError(f"name {name!r} is not defined", name=name)
        value = namespace[name]
        for attribute in self._attributes:
            value = getattr(value, attribute)
        return self._callee(value) if type(value) in _FUNCTIONS or value is type or value is id else value


def rewrite(code: types.CodeType, callee: Callable[[Any], Any]) -> types.CodeType:
    """``code`` with each called global passed through ``callee``."""
    program, constants = bytearray(code.co_code), list(code.co_consts)
    listing = list(dis.get_instructions(code))
    for start, first in enumerate(listing):
        if (
            first.opname != "LOAD_GLOBAL"
            or listing[start - 1].opname == "EXTENDED_ARG"
            or len(constants) > 255
        ):
            continue
        end = start + 1
        while listing[end].opname in ("LOAD_ATTR", "LOAD_METHOD") and not listing[end].is_jump_target:
            end += 1
        chain = listing[start:end]
        # A function to be called has a NULL beside it on the stack.
        pushed = sum(dis.stack_effect(each.opcode, each.arg) for each in chain)
        null_follows = sys.version_info >= (3, 13) and listing[end].opname == "PUSH_NULL"
        if pushed + null_follows != 2:
            continue
        new = [("LOAD_CONST", len(constants)), ("UNARY_INVERT", 0)]
        if pushed == 2:
            new.insert(2 if sys.version_info >= (3, 13) else 0, ("PUSH_NULL", 0))
        new += [("NOP", 0)] * ((listing[end].offset - first.offset) // 2 - len(new))
        program[first.offset : listing[end].offset] = [
            byte for name, arg in new for byte in (dis.opmap[name], arg)
        ]
        constants.append(_Load(callee, [each.argval for each in chain]))
    return code.replace(co_code=bytes(program), co_consts=tuple(constants))
