"""Detect that the code of a converted method was replaced, as IPython's autoreload does."""

import ast
import inspect
from collections.abc import Callable
from typing import Any

from .._fusion.source import SourceError
from .call_sites import ParsedFunction

GUARD = "_talu_guard"  # The free variable of a converted method that holds its `ReloadGuard`.


class ReloadGuard:
    """The code objects that ``function`` had when it was converted, as ``code_<depth>``.

    Args:
        function: the user's method, decorators included.
        reload: converts the edited class of a module, and returns the new method.
        is_current: False makes the first call reload.
    """

    def __init__(
        self, function: Any, reload: Callable[[Any], Any], is_current: bool = True
    ) -> None:
        self.function, self.reload = function, reload
        self.codes, self.defaults = get_codes(function), _get_defaults(function)
        for depth, code in enumerate(self.codes):
            setattr(self, f"code_{depth}", code if is_current else None)

    def __reduce__(self) -> tuple[Any, ...]:
        # cloudpickle imports `function` but copies a code object, which would look like an edit.
        is_current = self.codes == get_codes(self.function)
        return ReloadGuard, (self.function, self.reload, is_current)

    def insert_into(self, parsed: ParsedFunction) -> None:
        """Make the check the first statement, since `fuse` does not inline a decorated method."""
        test = " or ".join(
            f"{GUARD}.function{'.__wrapped__' * depth}.__code__ is not {GUARD}.code_{depth}"
            for depth in range(len(self.codes))
        )
        parameters, arguments = parsed.tree.args, list(parsed.positional_names)
        arguments += [f"*{parameters.vararg.arg}"] if parameters.vararg else []
        arguments += [f"{each.arg}={each.arg}" for each in parameters.kwonlyargs]
        arguments += [f"**{parameters.kwarg.arg}"] if parameters.kwarg else []
        call = f"{GUARD}.call_edited({', '.join(arguments)})"
        if inspect.isgeneratorfunction(parsed.function):
            call = f"(yield from {call})"
        statement = ast.parse(f"if {test}: return {call}").body[0]
        for node in ast.walk(statement):
            ast.copy_location(node, parsed.tree.body[0])
        parsed.tree.body.insert(0, statement)

    def call_edited(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        function = inspect.unwrap(self.reload(module))  # The decorators are already running.
        # The call in progress has bound the old defaults, which look like arguments by now.
        if changed := sorted(name for name, _ in self.defaults - _get_defaults(function)):
            raise SourceError(
                f"the default of {changed[0]!r} in {function.__qualname__} was edited after "
                "convert. The model now has the edited method: repeat this call"
            )
        return function(module, *args, **kwargs)


def get_codes(function: Any) -> list[Any]:
    """Return the code objects of ``function``'s decorators and of itself, outermost first."""
    if function is None:
        return []
    return [getattr(function, "__code__", None), *get_codes(getattr(function, "__wrapped__", None))]


def _get_defaults(function: Any) -> set[tuple[str, str]]:
    function = inspect.unwrap(function)
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    defaults = dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False))
    defaults |= function.__kwdefaults__ or {}
    # A reload creates each default again, at another address.
    return {(name, repr(value).partition(" at 0x")[0]) for name, value in defaults.items()}
