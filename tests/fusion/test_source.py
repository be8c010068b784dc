"""Parsing a function, and compiling a transformed tree back into one."""

import ast
import inspect
import runpy
import traceback

import pytest
import torch
from torch import nn

from talu_cuda._fusion.source import (
    SourceError,
    compile_function,
    find_methods,
    parse_function,
    replace_unwrapped,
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
    [("+= 1", "+= 1.0"), ("    x *= 2", "        x *= 2"), ("def", "\n\n\nclass A: pass\ndef")],
    ids=["constant", "indentation", "position"],
)
def test_edited_source_is_rejected(tmp_path, edit):
    source = "def function(x):\n    if x:\n        x += 1\n    x *= 2\n    return [x, x, x]\n"
    (path := tmp_path / "edited.py").write_text(source)
    function = runpy.run_path(str(path))["function"]
    assert parse_function(function).name == "function"
    path.write_text(source.replace(*edit))
    with pytest.raises(SourceError, match="does not match its bytecode"):
        parse_function(function)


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


def test_find_methods_follows_self_and_super():
    cls = make_class(1)
    assert {(method.owner, method.name) for method in find_methods(cls)} == {
        (cls, "forward"),
        (cls, "_Child__multiply"),
        (Base, "forward"),
        (Base, "add_offset"),
    }
