"""Which variables a piece of a function's syntax tree reads and writes."""

import ast
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_CLOSURES = (*DEFINITIONS, ast.Lambda, ast.GeneratorExp)
_SEES_LOCALS = frozenset({"locals", "vars", "dir", "eval", "exec", "breakpoint", "super"})


class Variables:
    """The variables of one function."""

    def __init__(self, function: Any, code: types.CodeType) -> None:
        self._body = function.body if isinstance(function.body, list) else [function.body]
        self.nodes = list(walk(self._body, skip=DEFINITIONS))
        variables = {*code.co_varnames, *code.co_cellvars}
        # Since Python 3.12 these include the variables of comprehensions, which hide no global.
        hidden = {
            name
            for node in self.nodes
            if isinstance(node, ast.comprehension)
            for name in writes([node.target])
        }
        arguments = {arg.arg for arg in ast.walk(function.args) if isinstance(arg, ast.arg)}
        self._arguments = arguments
        self.own = variables - (hidden - arguments - writes(self._body))
        self.visible = self.own | set(code.co_freevars)
        names = [node.id if isinstance(node, ast.Name) else getattr(node, "attr", "") for node in self.nodes]
        is_mangled = any(name.startswith("__") and not name.endswith("__") for name in names)
        # Whether a part of the function means the same when it is compiled on its own.
        self.can_be_split = not is_mangled and _SEES_LOCALS.isdisjoint(names)
        self._loops = [node for node in self.nodes if isinstance(node, (ast.While, ast.For))]
        updated = {node.target for node in self.nodes if isinstance(node, ast.AugAssign)}
        self._reads = [
            (_start(node), node.id)
            for node in walk(self._body)
            if isinstance(node, ast.Name) and (node in updated or not isinstance(node.ctx, ast.Store))
        ]

    def private(self, without: ast.AST | None = None) -> set[str]:
        """The variables that no other function can see, leaving aside the functions in ``without``."""
        closures = (node for node in walk(self._body, _CLOSURES, without) if isinstance(node, _CLOSURES))
        return self.own.difference(*map(reads, closures))

    def maybe_unbound(self) -> set[str]:
        return self.own & exposed(self._body, self._arguments)

    def compared_by_identity(self) -> set[str]:
        """The names beside an ``is`` that has no constant beside it."""
        tests = (node for node in self.nodes if isinstance(node, ast.Compare))
        return set().union(
            *(
                reads(test)
                for test in tests
                if isinstance(test.ops[0], (ast.Is, ast.IsNot))
                and not isinstance(test.comparators[0], ast.Constant)
            )
        )

    def read_later(self, first: ast.AST, last: ast.AST) -> set[str]:
        """The names that may be read once the statements from ``first`` to ``last`` have run."""
        start, end = _start(first), _end(last)
        earliest = min([start, *(_start(loop) for loop in self._loops if _start(loop) < start < _end(loop))])
        return {name for place, name in self._reads if place >= end or earliest <= place < start}


def _start(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _end(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset


def walk(nodes: Iterable[ast.AST], skip: Any = (), without: ast.AST | None = None) -> Iterator[Any]:
    """``nodes`` and their descendants, except ``without`` and the insides of the types in ``skip``."""
    for node in nodes:
        if node is not without:
            yield node
            if not isinstance(node, skip):
                yield from walk(ast.iter_child_nodes(node), skip, without)


def reads(node: ast.AST) -> set[str]:
    """The names that ``node`` reads, other than the variables of its own comprehensions and lambdas."""
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else {node.id}
    names = set().union(*map(reads, ast.iter_child_nodes(node)))
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        names.add(node.target.id)
    if isinstance(node, _COMPREHENSIONS):
        return names - writes(clause.target for clause in node.generators) | reads(node.generators[0].iter)
    if isinstance(node, ast.Lambda):
        return names - {arg.arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg)} | reads(node.args)
    return names


def writes(nodes: Iterable[ast.AST]) -> set[str]:
    found = walk(nodes, skip=(*_CLOSURES, *_COMPREHENSIONS))
    return {node.id for node in found if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def exposed(block: Sequence[ast.stmt], written: Iterable[str] = ()) -> set[str]:
    """The names that ``block`` may read before it writes them."""
    found: set[str] = set()
    _follow(block, set(written), found)
    return found


def _follow(block: Sequence[ast.stmt], written: set[str], found: set[str]) -> set[str]:
    """Returns the names that are surely written at the end of ``block``."""
    for statement in block:
        if isinstance(statement, ast.If):
            found |= reads(statement.test) - written
            written = _follow(statement.body, written, found) & _follow(statement.orelse, written, found)
        elif isinstance(statement, (ast.While, ast.For)):
            is_for = isinstance(statement, ast.For)
            found |= reads(statement.iter if is_for else statement.test) - written
            _follow(statement.body, written | writes([statement.target] if is_for else []), found)
            _follow(statement.orelse, written, found)
        elif isinstance(statement, ast.With):
            found |= set().union(*map(reads, statement.items)) - written
            _follow(statement.body, written | writes(statement.items), found)
        else:
            found |= reads(statement) - written
            written = written | writes(statement.targets if isinstance(statement, ast.Assign) else [])
    return written


def is_names(target: ast.AST) -> bool:
    """Whether assigning to ``target`` only binds names."""
    if isinstance(target, (ast.Tuple, ast.List)):
        return all(map(is_names, target.elts))
    return isinstance(target, ast.Name)


def parameters(names: Iterable[str]) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def inner_code(code: types.CodeType) -> types.CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, types.CodeType))
