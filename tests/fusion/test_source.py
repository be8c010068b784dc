"""Parsing a function, and compiling a transformed tree back into one."""

import ast
import functools
import inspect
import runpy
import traceback
import types
import weakref

import pytest
import torch
from torch import nn

from talu_cuda._fusion.decorators import replace_unwrapped
from talu_cuda._fusion.source import (
    SourceError,
    compile_function,
    find_methods,
    parse_function,
)


def replace_constant(function, old, new):
    tree = parse_function(function)
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and node.value == old:
            node.value = new
    return compile_function(tree, function)


class Base(nn.Module):
    def forward(self, x):
        return self.add_offset(x)

    def add_offset(self, x):
        return x + 1

    def unused(self):
        pass


def make_class(scale):
    class Child(Base):
        __offset = 100

        def __multiply(self, x):
            return x * scale

        def forward(self, x, shift=5, *, sign=1):
            text = """a
  b"""
            first = super().forward(self.__multiply(x)) + self.__offset + shift
            return sign * first + 1000, text, Child, torch.is_tensor(x)

    return Child


def test_compiled_function_keeps_its_scope_and_can_be_transformed_again():
    cls = make_class(3)
    first = replace_constant(cls.forward, 1000, 2000)
    second = replace_constant(first, 2000, 3000)
    results = [function(cls(), 2) for function in (cls.forward, first, second)]
    assert results == [(value, "a\n  b", cls, False) for value in (1112, 2112, 3112)]
    assert inspect.signature(second) == inspect.signature(cls.forward)
    assert second.__code__.co_qualname == cls.forward.__qualname__


def test_traceback_shows_the_original_line():
    with pytest.raises(TypeError) as raised:
        replace_constant(Base.add_offset, 1, None)(None, 1)
    assert traceback.extract_tb(raised.tb)[-1].line == "return x + 1"


@pytest.mark.parametrize(
    "edit",
    [("+= 1", "+= 1.0"), ("    x *= 2", "        x *= 2"), ("def function(x)", "def function(y)")],
    ids=["constant", "indentation", "parameter"],
)
def test_edited_source_is_rejected(tmp_path, edit):
    source = "def function(x):\n    if x:\n        x += 1\n    x *= 2\n    return [x, x, x]\n"
    (path := tmp_path / "edited.py").write_text(source)
    function = runpy.run_path(str(path))["function"]
    assert parse_function(function).name == "function"
    path.write_text(source.replace(*edit))
    with pytest.raises(SourceError, match="does not match its bytecode"):
        parse_function(function)


def test_moved_definition_is_found(tmp_path):
    source = "def function(x):\n    return x + 1\n"
    (path := tmp_path / "moved.py").write_text("\n" * 9 + source)
    function = runpy.run_path(str(path))["function"]
    path.write_text(source.replace("1", "2") + source)
    assert parse_function(function).lineno == 3


def test_function_without_source_is_rejected():
    exec("def function(): pass", namespace := {})
    with pytest.raises(SourceError, match="source of function is not available"):
        parse_function(namespace["function"])


def test_decorators_are_restored():
    @torch.no_grad()
    def function():
        return torch.is_grad_enabled(), 7

    replaced = replace_unwrapped(function, replace_constant(inspect.unwrap(function), 7, 8))
    assert (function(), replaced()) == ((False, 7), (False, 8))


def call_through_closure(function):
    def call_function():
        return function()

    return lambda: (function.__name__, call_function())[1]


def call_through_partial(function):
    bound = functools.partial(function)
    return lambda: (function.__name__, bound())[1]


def call_through_default(function):
    return lambda *, callees=(function,): (function.__name__, callees[0]())[1]


def call_recursively(function):
    def wrapper(depth=1):
        return wrapper(depth - 1) if depth else function()

    return wrapper


def call_through_attribute(function):
    def wrapper():
        return (function.__name__, wrapper.__wrapped__())[1]

    return wrapper


def call_through_object(function):
    holder = types.SimpleNamespace(callee=function)
    return lambda: (function.__name__, holder.callee())[1]


def call_through_weak_reference(function):
    reference = weakref.ref(function)
    return lambda: (function.__name__, reference()())[1]


REGISTRY = {}


def call_registered(name):
    return REGISTRY[name]()


def call_through_registry(function):
    REGISTRY[function.__name__] = function
    return lambda: call_registered(function.__name__)


def replace_decorated(make_wrapper):
    def function():
        return 7

    decorated = functools.wraps(function)(make_wrapper(function))
    return decorated, replace_unwrapped(decorated, replace_constant(function, 7, 8))


@pytest.mark.parametrize(
    "make_wrapper",
    [
        *(call_through_closure, call_through_partial, call_through_default),
        *(call_recursively, call_through_attribute),
    ],
)
def test_every_reference_of_a_decorator_is_replaced(make_wrapper):
    decorated, replaced = replace_decorated(make_wrapper)
    assert (decorated(), replaced(), inspect.unwrap(replaced)()) == (7, 8, 8)


@pytest.mark.parametrize(
    "make_wrapper",
    [call_through_object, call_through_weak_reference, call_through_registry, functools.cache],
)
def test_reference_that_cannot_be_replaced_raises(make_wrapper):
    with pytest.raises(SourceError, match=r"the decorator of .*function"):
        replace_decorated(make_wrapper)


def test_decorator_keeps_updating_its_own_attributes():
    def count_calls(function):
        def wrapper():
            wrapper.call_count += 1
            return function()

        wrapper.call_count = 0
        return wrapper

    decorated, replaced = replace_decorated(count_calls)
    assert (replaced(), decorated.call_count) == (8, 1)


def test_jaxtyped_function_is_replaced_and_still_checked():
    jaxtyping, beartype = pytest.importorskip("jaxtyping"), pytest.importorskip("beartype")

    @jaxtyping.jaxtyped(typechecker=beartype.beartype)
    def function(x: int) -> int:
        return x + 7

    replaced = replace_unwrapped(function, replace_constant(inspect.unwrap(function), 7, 8))
    assert (function(0), replaced(0)) == (7, 8)
    with pytest.raises(jaxtyping.TypeCheckError):
        replaced("text")


def test_find_methods_follows_self_and_super():
    cls = make_class(1)
    assert {(method.owner, method.name) for method in find_methods(cls)} == {
        (cls, "forward"),
        (cls, "_Child__multiply"),
        (Base, "forward"),
        (Base, "add_offset"),
    }
