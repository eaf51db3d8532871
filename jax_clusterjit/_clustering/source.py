"""Compiles a function again from its source, with changes. It keeps its file, its lines and its cells."""

import __future__

import ast
import copy
import functools
import inspect
import linecache
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from jax_clusterjit._clustering.variables import DEFINITIONS

_lock = threading.RLock()
_parse = functools.lru_cache(maxsize=8)(ast.parse)


def recompile(function: types.FunctionType, transform: Callable[[Any], None]) -> types.CodeType | None:
    """The code of ``function`` once ``transform`` has changed its tree, or None without its source."""
    # The compiler's warnings were given when the source was first compiled.
    with _lock, warnings.catch_warnings(action="ignore"):
        try:
            return _recompile(function, transform)
        except (SyntaxError, ValueError, RecursionError):
            return None


def _recompile(function: types.FunctionType, transform: Callable[[Any], None]) -> types.CodeType | None:
    code = function.__code__
    module = _parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        return None
    statements = [
        node for node in module.body if _first_line(node) <= code.co_firstlineno <= (node.end_lineno or 0)
    ]
    # Python compiles a call differently if the name is imported in the same unit, which a notebook's is not.
    for imports in (list(_imports(module)), []):
        originals = _compile([*imports, *statements], code)
        if code in originals:
            break
    else:
        return None
    statements = copy.deepcopy(statements)
    for node in [node for statement in statements for node in ast.walk(statement)]:
        is_function = isinstance(node, (ast.FunctionDef, ast.Lambda))
        if is_function and (getattr(node, "name", "<lambda>"), _first_line(node)) == _place(code):
            transform(node)
    candidates = _compile([*imports, *statements], code)
    if len(candidates) != len(originals):
        return None
    new = candidates[originals.index(code)]
    return new if new.co_freevars == code.co_freevars else None


def _first_line(node: Any) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _place(code: types.CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno


def _imports(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (ast.Import, ast.ImportFrom)):
            if getattr(child, "module", None) != "__future__":
                yield child
        elif not isinstance(child, (*DEFINITIONS, ast.expr)):
            yield from _imports(child)


def _compile(statements: list[ast.stmt], like: types.CodeType) -> list[types.CodeType]:
    """The code objects in ``statements`` that have the name and the first line of ``like``."""
    flags = like.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    pending = [compile(ast.Module(statements, []), like.co_filename, "exec", flags, dont_inherit=True)]
    for code in pending:
        pending += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [code for code in pending if _place(code) == _place(like)]


def clone(
    function: types.FunctionType, code: types.CodeType, closure: Any, namespace: Any = None
) -> types.FunctionType:
    new = types.FunctionType(code, namespace or function.__globals__, None, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    return new
