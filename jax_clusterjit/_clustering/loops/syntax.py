"""Reads a ``while`` or ``for`` statement into a small tree that `tracer.py` can run on tracers.

Assignments, ``if``, loops, ``break``, ``continue`` and ``list.append`` are kept. So are the stores to an
object and the calls of its methods, if every iteration has one. A block with any other statement becomes an
`Exit`: an iteration that reaches it is dropped and done again by Python.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import itertools
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_clusterjit._clustering.loops.hooks import StatementHooks
from jax_clusterjit._clustering.loops.logs import Log
from jax_clusterjit._clustering.variables import (
    Variables,
    exposed,
    inner_code,
    is_names,
    parameters,
    reads,
    writes,
)

ITEM = ".item"


class Logic(NamedTuple):
    operator: type[ast.AST]  # ``ast.And``, ``ast.Or`` or ``ast.Not``.
    operands: list[Test]


Test = Logic | types.CodeType


class If(NamedTuple):
    test: Test
    body: list[Any]
    orelse: list[Any]


class Append(NamedTuple):
    log: Log
    value: types.CodeType


class Loop(NamedTuple):
    test: Test | None  # Of a ``while``.
    iterable: types.CodeType | None  # Of a ``for``.
    body: list[Any]
    carried: tuple[str, ...]
    can_break: bool


class Exit:
    pass


class Outline(NamedTuple):
    """A loop, and the variables that it needs from its function."""

    loop: Loop
    carried: tuple[str, ...]
    invariant: tuple[str, ...]  # The roots of the ``logs`` come first.
    logs: tuple[Log, ...]
    reader: types.CodeType  # A function that reads the same globals, and closes over the other invariants.
    updated_in_place: frozenset[str]  # The targets of ``+=`` and the like.


class _Unsupported(Exception):
    pass


def outline_loops(variables: Variables, filename: str) -> dict[ast.AST, Outline]:
    """The loops of a function that might be compiled whole."""
    outlines = {}
    for node in variables.nodes:
        if isinstance(node, ast.While) or (isinstance(node, ast.For) and is_names(node.target)):
            with contextlib.suppress(_Unsupported):
                outlines[node] = _Reader(variables, filename).outline(node)
    return outlines


def _appended_to(statement: ast.AST) -> Log | None:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(owner, "append"), [value], [])):
            return None if isinstance(value, ast.Starred) else Log.named_by(owner)
    return None


def _is_kept(statement: ast.stmt) -> bool:
    match statement:
        case ast.Assign() | ast.AugAssign():
            return all(is_names(target) or _root(target) for target in _targets(statement))
        case ast.For(target, orelse=[]):
            return is_names(target)
        case ast.Expr(ast.Call(ast.Attribute() as method)):
            return bool(_root(method))
        case ast.If() | ast.Assert() | ast.While(orelse=[]) | ast.Break() | ast.Continue() | ast.Pass():
            return True
    return False


def _targets(statement: Any) -> list[Any]:
    pending = [*statement.targets] if isinstance(statement, ast.Assign) else [statement.target]
    for target in pending:
        pending += getattr(target, "elts", ())
    return [target for target in pending if not hasattr(target, "elts")]


def _root(node: ast.AST) -> str | None:
    """The ``a`` of ``a.b[c]``."""
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _owners(statement: ast.stmt) -> set[Any]:
    """The names of the objects that ``statement`` itself stores to, or calls a method of."""
    match statement:
        case ast.Assign() | ast.AugAssign():
            return {_root(target) for target in _targets(statement) if not is_names(target)}
        case ast.Expr(ast.Call(method)) if not _appended_to(statement):
            return {_root(method)}
    return set()


def _loaded(target: Any) -> ast.expr:
    load = copy.copy(target)
    load.ctx = ast.Load()
    return load


class _Reader:
    def __init__(self, variables: Variables, filename: str) -> None:
        self._variables = variables
        self._filename = filename
        self._expressions: list[ast.expr] = []
        self._written: set[str] = set()
        self._logs: set[Log] = set()
        self._owners: set[str] = set()

    def outline(self, node: ast.While | ast.For) -> Outline:
        if any(
            isinstance(each, (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)) for each in ast.walk(node)
        ):
            raise _Unsupported
        fixed = self._variables.visible - writes([node])
        self._logs = {log for each in ast.walk(node) if (log := _appended_to(each)) and log.root in fixed}
        self._owners = set().union(*map(_owners, node.body))
        loop = self._loop(node, is_outermost=True)
        if not self._variables.compared_by_identity().isdisjoint(loop.carried):
            raise _Unsupported
        if isinstance(loop.body[0], Exit) or self._written - self._variables.private(without=node):
            raise _Unsupported
        logs = tuple(sorted(self._logs, key=repr))
        reader = ast.Lambda(
            parameters(self._written | {log.root for log in logs if not log.step}),
            ast.Tuple(self._expressions, ast.Load()),
        )
        code = inner_code(
            inner_code(self._compile(ast.Lambda(parameters(self._variables.visible), reader), node))
        )
        updated = writes(each for each in ast.walk(node) if isinstance(each, ast.AugAssign))
        return Outline(
            loop,
            loop.carried,
            (*(log.root for log in logs), *code.co_freevars),
            logs,
            code,
            frozenset(updated),
        )

    def _loop(self, node: ast.While | ast.For, is_outermost: bool = False) -> Loop:
        outer, self._written = self._written, set()
        test = iterable = None
        # What an ``else`` needs to know, that there was a ``break``, is left to Python.
        body = self._block(node.body, may_break=not node.orelse)
        if isinstance(node, ast.While):
            test = self._test(node.test)
            needed = reads(node.test) | exposed(node.body)
        else:
            iterable = None if is_outermost else self._expression(node.iter)
            target = writes([node.target])
            body.insert(
                isinstance(body[0], Exit),
                self._compile(ast.Assign([node.target], ast.Name(ITEM, ast.Load())), node),
            )
            self._written |= target
            needed = reads(node.iter) | exposed(node.body, target)
        needed |= self._variables.read_later(node, node) | exposed(node.orelse)
        carried = tuple(sorted(self._written & needed))
        self._written |= outer
        return Loop(
            test, iterable, body, carried, any(isinstance(each, ast.Break) for each in ast.walk(node))
        )

    def _block(self, block: Sequence[ast.stmt], may_break: bool) -> list[Any]:
        for statement in block:
            log = _appended_to(statement)
            is_refused = (log and log not in self._logs) or (
                isinstance(statement, ast.Break) and not may_break
            )
            if is_refused or not (_is_kept(statement) and _owners(statement) <= self._owners):
                return [Exit()]
        return [self._statement(statement, may_break) for statement in block]

    def _statement(self, statement: Any, may_break: bool) -> Any:
        match statement:
            case ast.If(test, body, orelse):
                return If(self._test(test), self._block(body, may_break), self._block(orelse, may_break))
            case ast.Assert(test):
                return If(self._test(test), [], [Exit()])
            case ast.Assign() | ast.AugAssign():
                self._written |= writes([statement])
                stored = [_loaded(target) for target in _targets(statement) if not is_names(target)]
                self._expressions += [statement.value, *stored]
                return self._compile(statement, statement)
            case ast.While() | ast.For():
                return self._loop(statement)
            case ast.Expr(ast.Call() as call):
                log = _appended_to(statement)
                return Append(log, self._expression(call.args[0])) if log else self._expression(call)
        return statement

    def _test(self, test: ast.expr) -> Test:
        match test:
            case ast.BoolOp(operator, operands):
                return Logic(type(operator), [self._test(operand) for operand in operands])
            case ast.UnaryOp(ast.Not(), operand):
                return Logic(ast.Not, [self._test(operand)])
            case ast.Compare(left, operators, rights) if len(operators) > 1:
                links = zip(itertools.pairwise((left, *rights)), operators, strict=True)
                comparisons = [ast.copy_location(ast.Compare(a, [op], [b]), test) for (a, b), op in links]
                return Logic(ast.And, [self._test(comparison) for comparison in comparisons])
        return self._expression(test)

    def _expression(self, expression: ast.expr) -> types.CodeType:
        self._expressions.append(expression)
        return self._compile(expression, expression)

    def _compile(self, node: Any, place: ast.AST) -> types.CodeType:
        node = ast.copy_location(copy.deepcopy(node), place)
        if not isinstance(node, ast.Lambda):
            node = StatementHooks(self._logs).visit(node)
        tree, mode = (
            (ast.Expression(node), "eval") if isinstance(node, ast.expr) else (ast.Module([node], []), "exec")
        )
        return compile(ast.fix_missing_locations(tree), self._filename, mode, dont_inherit=True)
