"""Changes the statements of a compiled loop, and its helpers, so that `execution` sees what they do."""

import ast
import types
from typing import Any

from jax_clusterjit._clustering import source
from jax_clusterjit._clustering.loops.logs import Log
from jax_clusterjit._clustering.memo.purity import per_code
from jax_clusterjit._clustering.variables import DEFINITIONS

CALLEE = ".callee"
CHOICE = ".choice"
OWNER = ".owner"
WINDOW = ".window"


def _hook(name: str, *args: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(ast.Name(name, ast.Load()), list(args), []), args[0])


class _Hooks(ast.NodeTransformer):
    """Passes what is called through `CALLEE`, tested through `CHOICE`, and sliced through `WINDOW`."""

    def visit(self, node: Any) -> Any:
        if isinstance(node, (*DEFINITIONS, ast.pattern)):
            return node
        node = super().visit(node)
        match node:
            case ast.If() | ast.IfExp() | ast.While() | ast.Assert():
                node.test = _hook(CHOICE, node.test)
            case ast.UnaryOp(ast.Not()):
                node.operand = _hook(CHOICE, node.operand)
            case ast.BoolOp():
                node.values = [_hook(CHOICE, value) for value in node.values]
                return ast.copy_location(ast.Attribute(node, "value", ast.Load()), node)
            case ast.Call():
                node.func = _hook(CALLEE, node.func)
            case ast.Subscript(value, index, ast.Load()) if ast.Slice in map(type, ast.walk(index)):
                return _hook(WINDOW, value, index)
        return node


class StatementHooks(_Hooks):
    """Also passes what is stored to through `OWNER`, and reads the length of a log from a variable."""

    def __init__(self, logs: set[Log]) -> None:
        self._logs = logs

    def visit(self, node: Any) -> Any:
        match node:
            case ast.Call(ast.Name("len"), [owner], []) if (log := Log.named_by(owner)) and log in self._logs:
                return ast.copy_location(ast.Name(log.length, ast.Load()), node)
        node = super().visit(node)
        if isinstance(node, (ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Store):
            node.value = _hook(OWNER, node.value)
        return node


@per_code
def hooked_code(function: types.FunctionType) -> types.CodeType | None:
    def transform(node: Any) -> None:
        body, hooks = node.body, _Hooks()
        node.body = [*map(hooks.visit, body)] if isinstance(body, list) else hooks.visit(body)
        ast.fix_missing_locations(node)

    return source.recompile(function, transform)
