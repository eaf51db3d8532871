"""Changes a function's syntax tree so that its calls, operators and loops can be recorded.

``jnp.tanh(w @ x)`` becomes ``callee(jnp.tanh)(matmul(w, x))``. The hooks are constants of the new code,
so no name is added to any namespace.
"""

import ast
import functools
import types
from collections.abc import Callable
from typing import Any

from jax_clusterjit._clustering import operators, source
from jax_clusterjit._clustering.loops import rows, syntax
from jax_clusterjit._clustering.loops.launch import LoopSite
from jax_clusterjit._clustering.rewriting.adapters import REWRITTEN, guarded
from jax_clusterjit._clustering.rewriting.blocks import BlockFinder
from jax_clusterjit._clustering.variables import DEFINITIONS, Variables

_OPERATOR_NAMES = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv"},
    **{ast.Mod: "mod", ast.Pow: "pow", ast.MatMult: "matmul", ast.BitAnd: "and", ast.BitOr: "or"},
    **{ast.BitXor: "xor", ast.LShift: "lshift", ast.RShift: "rshift"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
    **{ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"},
}
_DEFINITIONS = (*DEFINITIONS, ast.Lambda)

_WHILE = """
RUN = START()
while True:
    if RUN.is_due():
        try: CARRIED = RUN.advance(CARRIED, INVARIANT)
        except UNBOUND: pass
    if RUN.is_done or not TEST:
        RUN.is_done = True
        break
    BODY
if RUN.is_done:
    ELSE
"""
_FOR = """
RUN = START()
for TARGET in RUN.iterate(ITERABLE):
    if RUN.is_due():
        try: CARRIED = RUN.advance(CARRIED, INVARIANT)
        except UNBOUND: pass
        if RUN.is_done: continue
        TARGET = RUN.item
    BODY
else:
    ELSE
"""


def rewrite(function: types.FunctionType, callee: Callable[[Any], Any]) -> types.CodeType | None:
    """The rewritten code of ``function``, or None without its source."""
    transformer = _Transformer(function, callee)
    code = source.recompile(function, transformer.transform)
    return code and _link(code.replace(co_consts=(*code.co_consts, REWRITTEN)), transformer.hooks)


def _link(constant: Any, hooks: dict[str, Any]) -> Any:
    if isinstance(constant, types.CodeType):
        return constant.replace(co_consts=tuple(_link(each, hooks) for each in constant.co_consts))
    return hooks.get(constant, constant) if type(constant) is str else constant


class _Transformer(ast.NodeTransformer):
    """Changes the body of one function. The functions inside it are rewritten when they are called."""

    def __init__(self, function: types.FunctionType, callee: Callable[[Any], Any]) -> None:
        self.hooks: dict[str, Any] = {}
        self._function = function
        self._finished: set[ast.AST] = set()
        self._callee = callee
        self._loops: dict[ast.AST, syntax.Outline] = {}

    def transform(self, node: Any) -> None:
        code, is_lambda = self._function.__code__, isinstance(node, ast.Lambda)
        variables = Variables(node, code)
        if variables.can_be_split:
            self._loops = syntax.outline_loops(variables, code.co_filename)
            finder = BlockFinder(self._function, variables, self._hook)
            node.body = finder.visit(node.body) if is_lambda else finder.statements(node.body)
            ast.fix_missing_locations(node)
        body: Any = node.body
        node.body = self.visit(body) if is_lambda else self._block(body)
        ast.fix_missing_locations(node)

    def visit(self, node: ast.AST) -> Any:
        is_left = isinstance(node, (*_DEFINITIONS, ast.pattern)) or node in self._finished
        return node if is_left else super().visit(node)

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return self.generic_visit(ast.Module(statements, [])).body  # pyright: ignore[reportAttributeAccessIssue]

    def _constant(self, value: Any) -> ast.expr:
        name = f"\0hook {id(value)}"
        self.hooks[name] = value
        # The compiler reduces this to its constant, without the warning that a string is being called.
        return ast.IfExp(ast.Constant(True), ast.Constant(name), ast.Constant(None))

    def _hook(self, node: ast.AST, hook: Any, *args: ast.expr) -> ast.expr:
        call = ast.copy_location(ast.Call(self._constant(hook), list(args), []), node)
        self._finished.add(call)
        return call

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        node.func = self._hook(node.func, self._callee, node.func)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        return self._hook(node, operators.BINARY[_OPERATOR_NAMES[type(node.op)]], node.left, node.right)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.op, ast.Not) or isinstance(node.operand, ast.Constant):
            return node
        return self._hook(node, operators.UNARY[_OPERATOR_NAMES[type(node.op)]], node.operand)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        kind, right = type(node.ops[0]), node.comparators[0]
        if len(node.ops) == 1 and kind in _OPERATOR_NAMES:
            return self._hook(node, operators.BINARY[_OPERATOR_NAMES[kind]], node.left, right)
        if len(node.ops) == 1 and kind in (ast.Is, ast.IsNot) and not isinstance(right, ast.Constant):
            same = self._hook(node, operators.is_same, node.left, right)
            return same if kind is ast.Is else ast.copy_location(ast.UnaryOp(ast.Not(), same), node)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        is_load = isinstance(node.ctx, ast.Load) and not _is_blocks_result(node)
        return self._hook(node, operators.getitem, node.value, node.slice) if is_load else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load) and node.attr in operators.PROPERTIES:
            return self._hook(node, operators.attribute, node.value, ast.Constant(node.attr))
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        self.generic_visit(node)
        target = node.target
        if not isinstance(target, ast.Name):
            target.value = self._hook(target, operators.Place, target.value)
            return node
        old = ast.copy_location(ast.Name(target.id, ast.Load()), target)
        new = self._hook(node, operators.IN_PLACE[_OPERATOR_NAMES[type(node.op)]], old, node.value)
        return ast.copy_location(ast.Assign([target], new), node)

    def visit_While(self, node: ast.While) -> Any:
        outline = self._loops.get(node)
        self.generic_visit(node)
        return self._loop(node, outline, _WHILE, TEST=node.test) if outline else node

    def visit_For(self, node: Any) -> Any:
        outline = self._loops.get(node)
        iterable = self._with_rows(node.iter) if outline else self.visit(node.iter)
        node.iter = self._hook(node.iter, guarded, iterable)
        self.generic_visit(node)
        return self._loop(node, outline, _FOR, TARGET=node.target, ITERABLE=node.iter) if outline else node

    def _with_rows(self, node: ast.expr) -> ast.expr:
        """The rewritten ``node``, in which ``zip`` and ``enumerate`` keep hold of their arrays."""
        if not (isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("zip", "enumerate")):
            return self.visit(node)
        combine = functools.partial(rows.combine, self._callee)
        call: Any = self._hook(node, combine, node.func, *map(self._with_rows, node.args))
        call.keywords = [self.visit(keyword) for keyword in node.keywords]
        return call

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        node.iter = self._hook(node.iter, guarded, node.iter)
        return node

    def _loop(self, node: Any, outline: syntax.Outline, template: str, **parts: Any) -> list[ast.stmt]:
        """A loop that offers, at the start of an iteration, to hand itself to `LoopRun`."""
        parts |= {
            "RUN": f".loop{node.lineno}",
            "START": self._constant(LoopSite(outline).start),
            "UNBOUND": self._constant(NameError),
            "CARRIED": outline.carried,
            "INVARIANT": outline.invariant,
            "BODY": node.body,
            "ELSE": node.orelse or [ast.Pass()],
        }
        module = ast.parse(template)
        for each in ast.walk(module):
            ast.copy_location(each, getattr(node, "test", None) or node.iter)
        return _Template(parts).visit(module).body


def _is_blocks_result(node: ast.Subscript) -> bool:
    return isinstance(node.value, ast.BoolOp) and isinstance(node.value.values[-1], ast.Tuple)


class _Template(ast.NodeTransformer):
    """Fills the names of a template: with a node, a block, another name, or a tuple of names."""

    def __init__(self, parts: dict[str, Any]) -> None:
        self._parts = parts

    def visit_Expr(self, node: Any) -> Any:
        return self._parts[node.value.id]

    def visit_Name(self, node: ast.Name) -> Any:
        part = self._parts[node.id]
        if isinstance(part, tuple):
            part = ast.Tuple([ast.Name(name, node.ctx) for name in part], node.ctx)
        elif isinstance(part, str):
            part = ast.Name(part, node.ctx)
        return part if hasattr(part, "lineno") else ast.copy_location(part, node)
