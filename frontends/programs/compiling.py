"""Compiles a program so that its loops can be cut short, and so that it tells which calls of a model it reached."""

import ast
import importlib.machinery
import linecache
from pathlib import Path
from types import CodeType
from typing import Any

from floodmark.frontends.programs.loops import Loops
from floodmark.frontends.programs.stages import METHODS
from floodmark.frontends.source import Place
from floodmark.frontends.tracing.patching import Original, wrap
from floodmark.frontends.tracing.user_code import is_users

HELPER = "__floodmark__"  # the Compiler, among the builtins


class Compiler:
    def __init__(self, loops: Loops) -> None:
        self.loops = loops
        self.unreached: dict[Place, str] = {}
        wrap((importlib.machinery.SourceFileLoader, "get_code"), self._import)

    def compile(
        self, source: str | bytes, filename: str, *, is_main: bool = False, line: int | None = None
    ) -> CodeType:
        """With `line`, all of the code counts as that line."""
        tree = ast.parse(source, filename)
        if line:
            ast.increment_lineno(tree, line - 1)
        elif isinstance(source, str):  # AutoGraph reads functions from here
            linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
        rewriter = _Rewriter(Path(filename).name)
        tree = ast.fix_missing_locations(rewriter.visit(tree))
        self.unreached |= rewriter.calls if is_main else {}
        return compile(tree, filename, "exec", dont_inherit=True)

    def reach(self, place: tuple[str, int], method: object) -> Any:
        self.unreached.pop(Place(*place), None)
        return method

    def _import(self, original: Original, loader: Any, name: str) -> object:
        path = loader.get_filename(name)
        return self.compile(loader.get_data(path), path) if is_users(path) else original(loader, name)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, file: str) -> None:
        self.file = file
        self.calls: dict[Place, str] = {}

    def visit_For(self, node: ast.For) -> ast.For:
        tests = (each.test for each in ast.walk(node) if isinstance(each, ast.If | ast.IfExp))
        parts = {ast.unparse(part) for test in tests for part in ast.walk(test) if _may_be_number(part)}
        getters = "".join(f"lambda: {part}, " for part in sorted(parts))
        self.generic_visit(node)
        node.iter = self._call(node, f"{HELPER}.loops.rounds(_, {self._place(node)}, lambda: ({getters}))", node.iter)
        return node

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        self.generic_visit(node)
        name = f"__floodmark_{node.lineno}__"
        start = ast.Assign([ast.Name(name, ast.Store())], self._call(node, f"{HELPER}.loops.start(_)", self._at(node)))
        node.test = self._call(node, f"{name}.test(_)", node.test)
        return [ast.copy_location(start, node), node]

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr in METHODS:
            self.calls[Place(self.file, node.lineno)] = node.func.attr
            node.func = self._call(node, f"{HELPER}.reach({self._place(node)}, _)", node.func)
        return node

    def _place(self, node: ast.stmt | ast.expr) -> str:
        return repr((self.file, node.lineno))

    def _at(self, node: ast.stmt) -> ast.expr:
        return ast.copy_location(ast.Constant((self.file, node.lineno)), node)  # type: ignore[arg-type]

    def _call(self, node: ast.stmt | ast.expr, template: str, argument: ast.expr) -> ast.expr:
        """The call in `template`, with `argument` in place of its _."""
        call: Any = ast.parse(template, mode="eval").body
        for part in ast.walk(call):
            ast.copy_location(part, argument)
        call.args = [argument if getattr(given, "id", "") == "_" else given for given in call.args]
        return call  # type: ignore[no-any-return]


def _may_be_number(node: ast.AST) -> bool:
    """A literal, a name, or an attribute of one, as in args.every."""
    owner = node.value if isinstance(node, ast.Attribute) else node
    return isinstance(owner, ast.Name) or (isinstance(node, ast.Constant) and type(node.value) is int)
