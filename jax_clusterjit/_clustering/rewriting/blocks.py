"""Records a straight run of statements, or one large expression, as a single operation.

``y = jnp.tanh(w @ x) + b`` becomes ``y = (block(jnp.tanh, w, x, b) or (jnp.tanh(w @ x) + b,))[0]``, where the
block is a function of its arguments alone. What is chosen here is only a guess at what will pay: `memo`
decides on each call whether it is sound, and the original statements run if it is not.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

from jax_clusterjit._clustering import operators
from jax_clusterjit._clustering.memo import library, lookup
from jax_clusterjit._clustering.memo.description import Block
from jax_clusterjit._clustering.memo.purity import code_of, is_users_function
from jax_clusterjit._clustering.variables import (
    DEFINITIONS,
    Variables,
    exposed,
    inner_code,
    is_names,
    parameters,
    reads,
    walk,
    writes,
)

# Recording a block takes about as long as recording this many operations.
_MIN_OPERATIONS = 3

_FREE_BUILTINS = (abs, enumerate, len, list, range, reversed, sum, tuple, zip)
_CONTAINERS = (ast.Tuple, ast.List, ast.Dict, ast.Slice, ast.Starred, ast.keyword)
_TESTS_OF_IDENTITY = (ast.Is, ast.IsNot, ast.In, ast.NotIn)
_SKIPPABLE = (ast.ListComp, ast.DictComp, ast.GeneratorExp, ast.Lambda)  # Their names may never be read.
_UNKNOWN = object()
_RESULT = ".block"


class _Unsuited(Exception):
    pass


class BlockFinder(ast.NodeTransformer):
    """``hook(node, function, *args)`` must give a call of ``function`` that is not rewritten further."""

    def __init__(
        self, function: types.FunctionType, variables: Variables, hook: Callable[..., ast.expr]
    ) -> None:
        self._filename = function.__code__.co_filename
        self._name = function.__code__.co_name
        self._variables = variables
        self._private = variables.private()
        self._maybe_unbound = variables.maybe_unbound()
        self._hook = hook
        self._values = function.__builtins__ | function.__globals__
        for name in variables.visible:
            self._values.pop(name, None)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                self._values[name] = cell.cell_contents

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, (*DEFINITIONS, ast.Lambda, ast.pattern)):
            return node
        if isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call, ast.ListComp, ast.DictComp)):
            if self._size([node]) >= _MIN_OPERATIONS and (call := self._block([], [node], node)):
                either = ast.BoolOp(ast.Or(), [call, ast.Tuple([node], ast.Load())])
                return ast.copy_location(ast.Subscript(either, ast.Constant(0), ast.Load()), node)
        elif not isinstance(node, ast.expr):
            blocks = {
                name: getattr(node, name) for name in ("body", "orelse", "finalbody") if hasattr(node, name)
            }
            for name in blocks:
                setattr(node, name, [])
            self.generic_visit(node)
            for name, statements in blocks.items():
                setattr(node, name, self.statements(statements))
            return node
        return self.generic_visit(node)

    def statements(self, statements: Iterable[Any]) -> list[ast.stmt]:
        result, run = [], []
        for statement in statements:
            if self._is_assignment(statement):
                run.append(statement)
                # What a later statement calls must see the new value.
                if not self._private.issuperset(writes([statement])):
                    result += self._run(run)
                    run = []
                continue
            field = {ast.If: "test", ast.Return: "value"}.get(type(statement), "")
            if run and (tail := getattr(statement, field, None)) and self._size([tail]) > 0:
                run.append(ast.copy_location(ast.Assign([ast.Name(f".{field}", ast.Store())], tail), tail))
                setattr(statement, field, ast.copy_location(ast.Name(f".{field}", ast.Load()), tail))
            result += [*self._run(run), self.visit(statement)]
            run = []
        return result + self._run(run)

    def _is_assignment(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.AugAssign(ast.Name(), _, ast.Constant()):  # Most likely a Python counter.
                return False
            case ast.Assign([target], value) | ast.AugAssign(target, _, value):
                return is_names(target) and self._size([value]) >= 0
        return False

    def _run(self, run: list[Any]) -> list[ast.stmt]:
        call, names = None, []
        if len(run) > 1 and self._size(statement.value for statement in run) >= _MIN_OPERATIONS:
            needed = self._variables.read_later(run[0], run[-1]) | exposed(run)
            names = sorted(writes(run) - (self._private - needed))
            call = self._block(run, [ast.Name(name, ast.Load()) for name in names], run[0]) if names else None
        fallback = [self.visit(statement) for statement in run]
        if not call:
            return fallback
        targets = ast.Tuple([ast.Name(name, ast.Store()) for name in names], ast.Store())
        unpack = ast.Assign([targets], ast.Name(_RESULT, ast.Load()))
        forget = ast.Delete([ast.Name(_RESULT, ast.Del())])
        test = ast.NamedExpr(ast.Name(_RESULT, ast.Store()), call)
        return [ast.copy_location(ast.If(test, [unpack, forget], fallback), run[0])]

    def _block(self, run: list[ast.stmt], results: list[ast.expr], place: ast.AST) -> ast.expr | None:
        """A call that gives the ``results`` after ``run``, or None."""
        body = copy.deepcopy([*run, ast.Return(ast.Tuple(results, ast.Load()))])
        chains = _Chains(self._lookup, exposed(body))
        body = [chains.visit(statement) for statement in body]
        names = sorted(exposed(body))
        skippable = (node for node in walk(body) if isinstance(node, _SKIPPABLE))
        if not self._maybe_unbound.isdisjoint(set().union(*map(reads, skippable))):
            return None
        definition = ast.copy_location(ast.FunctionDef(self._name, parameters(names), body, []), place)
        module = ast.fix_missing_locations(ast.Module([definition], []))
        function = types.FunctionType(inner_code(compile(module, self._filename, "exec")), {})
        if not code_of(function).may_be_pure:
            return None
        args = [chains.found.get(name) or ast.Name(name, ast.Load()) for name in names]
        return self._hook(place, functools.partial(lookup.record_block, Block(function)), *args)

    def _lookup(self, node: ast.AST) -> Any:
        """The value that a name, or a module's attribute, has now."""
        if isinstance(node, ast.Attribute):
            owner = self._lookup(node.value)
            return vars(owner).get(node.attr, _UNKNOWN) if type(owner) is types.ModuleType else _UNKNOWN
        return self._values.get(node.id, _UNKNOWN) if isinstance(node, ast.Name) else _UNKNOWN

    def _size(self, expressions: Iterable[ast.AST]) -> int:
        """About how many operations there are in ``expressions``; -1 if they are unlikely to be traceable."""
        try:
            return sum(map(self._count, expressions))
        except _Unsuited:
            return -1

    def _count(self, node: ast.AST) -> int:
        match node:
            case ast.Call():
                return self._count_call(node)
            case ast.Compare(_, [test], _) if not isinstance(test, _TESTS_OF_IDENTITY):
                own = 1
            case ast.BinOp() | ast.UnaryOp(ast.USub() | ast.UAdd() | ast.Invert(), _):
                own = any(isinstance(each, ast.Name) for each in ast.walk(node))
            case ast.Subscript(_, index) if not any(
                isinstance(each, ast.Compare) for each in ast.walk(index)
            ):
                own = not isinstance(index, ast.Constant)
            case ast.Slice(lower) if lower and reads(lower):  # A window that moves is an operand only alone.
                raise _Unsuited
            case ast.ListComp() | ast.DictComp() | ast.GeneratorExp():
                return _MIN_OPERATIONS * sum(map(self._count, ast.iter_child_nodes(node)))
            case ast.Name() | ast.Constant() | ast.Attribute() | ast.comprehension(ifs=[]):
                own = getattr(node, "attr", None) in operators.PROPERTIES
            case _:
                own = 0
                if isinstance(node, (ast.expr, ast.comprehension)) and not isinstance(node, _CONTAINERS):
                    raise _Unsuited
        return own + sum(map(self._count, ast.iter_child_nodes(node)))

    def _count_call(self, node: ast.Call, is_called: bool = False) -> int:
        function = self._lookup(node.func)
        arguments = (
            each.body if isinstance(each, ast.Lambda) else each for each in (*node.args, *node.keywords)
        )
        inside = sum(map(self._count, arguments))
        if isinstance(node.func, ast.Call):
            return inside + self._count_call(node.func, is_called=True)
        if any(function is each for each in library.TRANSFORMATIONS):
            if is_called:
                return inside + _MIN_OPERATIONS
        elif any(function is each for each in _FREE_BUILTINS):
            return inside
        elif is_users_function(function):
            if code_of(function).may_be_pure and not code_of(function).failures:
                return inside + _MIN_OPERATIONS - 1
        elif function is not _UNKNOWN:
            if library.is_pure(function) and library.is_of_jax(function):
                return inside + 1
        elif isinstance(node.func, ast.Attribute) and node.func.attr in (
            *operators.METHODS,
            *operators.UPDATES,
        ):
            return inside + 1 + self._count(node.func.value)
        raise _Unsuited


class _Chains(ast.NodeTransformer):
    """Makes a parameter of each attribute of a module, such as ``jnp.tanh``."""

    def __init__(self, lookup: Callable[[ast.AST], Any], inputs: set[str]) -> None:
        self._lookup = lookup
        self._inputs = inputs
        self.found: dict[str, ast.expr] = {}

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if self._lookup(node) is _UNKNOWN or not reads(node) <= self._inputs:
            return self.generic_visit(node)
        name = ast.unparse(node)
        self.found[name] = node
        return ast.copy_location(ast.Name(name, ast.Load()), node)
