"""Which variables of a function may hold a `Deferred`, and which reads of them are the last."""

import ast
from collections import Counter
from collections.abc import Iterable

# Their code runs later or elsewhere, so it is not rewritten.
NESTED_SCOPES = (ast.Lambda, ast.GeneratorExp, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)


class Liveness:
    """A backward liveness analysis of one function.

    Attributes:
        variables: the first argument and the targets of plain assignments, if only rewritten code
            reads them. No other variable holds a `Deferred`.
        last_uses: the ``Name`` nodes after which the variable's value is never read.
        protected: the statements that an exception handler may observe half done: in a ``try`` or
            ``with``, a return or an assignment to a variable that is read after the exception.
    """

    def __init__(self, tree: ast.FunctionDef) -> None:
        nodes = [node for statement in tree.body for node in ast.walk(statement)]
        self.variables = {node.arg for node in (*tree.args.posonlyargs, *tree.args.args)[1:2]}
        for node in nodes:
            match node:
                case (
                    ast.Assign([ast.Name(name)])
                    | ast.AnnAssign(ast.Name(name))
                    | ast.AugAssign(ast.Name(name))
                ):
                    self.variables.add(name)
        for node in nodes:
            if isinstance(node, (*NESTED_SCOPES, ast.TypeAlias)):
                self.variables -= _count_reads([node]).keys()
            if isinstance(node, (ast.Global, ast.Nonlocal)):
                self.variables -= set(node.names)
        self.last_uses: set[ast.AST] = set()
        self.protected: set[ast.AST] = set()
        self._live_on_exception: set[str] | None = None
        self._live_on_jump: set[str] = set()
        self._visit_block(tree.body, set())

    def _visit_block(self, statements: list[ast.stmt], live: set[str]) -> set[str]:
        """Return the variables that are live before ``statements``, given those live after."""
        for statement in reversed(statements):
            live = self._visit_statement(statement, live | (self._live_on_exception or set()))
        return live

    def _visit_statement(self, node: ast.stmt, live: set[str]) -> set[str]:
        match node:
            case (
                ast.Assign([ast.Name(name)])
                | ast.AnnAssign(ast.Name(name), _, ast.expr())
                | (ast.AugAssign(ast.Name(name)))
            ):
                if name not in (self._live_on_exception or ()):
                    return self._mark_last_uses(node, live - {name})
                self.protected.add(node)
                return self._mark_last_uses(node, live)
            case ast.Assign() | ast.AugAssign() | ast.Expr():
                return self._mark_last_uses(node, live)
            case ast.Return():
                if self._live_on_exception is not None:
                    self.protected.add(node)
                return self._mark_last_uses(node, self._live_on_exception or set())
            case ast.Break() | ast.Continue():
                return self._live_on_jump
            case ast.If(test, body, orelse):
                live = self._visit_block(body, live) | self._visit_block(orelse, live)
                return live | _count_reads([test]).keys()
            case ast.For() | ast.While():
                return self._visit_loop(node, live)
            case ast.With() | ast.Try():
                return self._visit_protected(node, live)
        # `match` and the like may contain any statement.
        self.protected.update(ast.walk(node))
        return live | self._live_on_jump | _count_reads([node]).keys()

    def _visit_loop(self, node: ast.For | ast.While, live: set[str]) -> set[str]:
        header = [node.iter, node.target] if isinstance(node, ast.For) else [node.test]
        live = live | self._visit_block(node.orelse, live) | _count_reads(header).keys()
        outer, previous = self._live_on_jump, None
        while live != previous:
            previous = self._live_on_jump = live
            live = live | self._visit_block(node.body, live)
        self._live_on_jump = outer
        return live

    def _visit_protected(self, node: ast.With | ast.Try, live: set[str]) -> set[str]:
        others: list[ast.AST] = (
            [*node.items]
            if isinstance(node, ast.With)
            else [*node.handlers, *node.orelse, *node.finalbody]
        )
        self.protected.update(each for other in others for each in ast.walk(other))
        # A context manager may suppress an exception too, and a handler may leave a loop.
        outer = self._live_on_exception
        live = self._live_on_exception = live | self._live_on_jump | _count_reads(others).keys()
        live = live | self._visit_block(node.body, live)
        self._live_on_exception = outer
        return live

    def _mark_last_uses(self, node: ast.stmt, live: set[str]) -> set[str]:
        read_counts = _count_reads([node])
        for name in ast.walk(node):
            if isinstance(name, ast.Name):
                is_last = read_counts[name.id] == 1 and name.id not in live
                (self.last_uses.add if is_last else self.last_uses.discard)(name)
        return live | read_counts.keys()


def _count_reads(nodes: Iterable[ast.AST]) -> Counter[str]:
    """Count the reads of each name on one path. One in a comprehension counts as several."""
    counts: Counter[str] = Counter()
    for node in nodes:
        match node:
            case ast.Name(name, ast.Load()):
                counts[name] += 1
            case ast.IfExp(test, body, orelse):
                counts.update(
                    _count_reads([test]) + (_count_reads([body]) | _count_reads([orelse]))
                )
            case ast.AugAssign(ast.Name(name), _, value):
                counts.update([name, *_count_reads([value]).elements()])
            case _:
                inner = _count_reads(ast.iter_child_nodes(node))
                counts.update(inner + inner if isinstance(node, _COMPREHENSIONS) else inner)
    return counts
