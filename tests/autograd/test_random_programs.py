"""In any autograd program, every value and gradient is that of the plain formula in float64."""

import re

import pytest
import torch

from talu_cuda import functional, modules

from .op_statements import OP_STATEMENTS
from .programs import Program

QUICK_SEEDS = range(20)


def check_program(name, seed, device):
    actual, expected = (Program(seed, device, uses_formulas) for uses_formulas in (False, True))
    arguments = OP_STATEMENTS[name], list(OP_STATEMENTS.values())
    expected.run(*arguments)
    try:
        actual.run(*arguments)
        torch.testing.assert_close(actual.results, expected.results, rtol=1e-8, atol=1e-9)
    except Exception as error:
        # An overwritten operand must give this error or the right gradient, never a wrong one.
        if actual.has_overwritten_saved_tensor and "modified by an inplace" in str(error):
            return
        error.add_note("\n".join([f"The program of seed {seed}:", *expected.statements]))
        raise


def check_programs(name, seeds, device):
    for seed in seeds:
        check_program(name, seed * 100 + list(OP_STATEMENTS).index(name), device)


@pytest.mark.parametrize(
    "seeds", [QUICK_SEEDS, pytest.param(range(20, 60), marks=pytest.mark.slow)], ids=["few", "more"]
)
@pytest.mark.parametrize("name", OP_STATEMENTS)
def test_random_programs_match_the_formula(backend, device, name, seeds):
    check_programs(name, seeds, device)


def test_random_programs_detect_a_view_with_a_stale_grad_fn(monkeypatch):
    """The mutant has the fault of 0.2.0: the base's gradient is right, and the view's is not."""
    talu = functional.talu

    def call_mutant(input, alpha, inplace=False, dim=1):
        if not inplace or input._base is None:
            return talu(input, alpha, inplace, dim)
        output = talu(input.clone(), alpha, False, dim)
        torch.autograd.graph.increment_version(input)
        _ = input.grad_fn
        with torch.autograd._unsafe_preserve_version_counter(input):
            input.view_as(input).copy_(output)
        return input

    monkeypatch.setattr(functional, "talu", call_mutant)
    with pytest.raises(AssertionError, match="gradient of"):
        check_programs("talu in place", QUICK_SEEDS, torch.device("cpu"))


def test_every_public_op_has_a_statement():
    names = {re.sub(r"\dd$", "", name) for name in (*functional.__all__, *modules.__all__)}
    assert names <= OP_STATEMENTS.keys()
