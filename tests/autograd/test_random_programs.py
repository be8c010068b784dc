"""In any autograd program, every value and gradient is that of the plain formula in float64."""

import re

import pytest
import torch

from talu_cuda import functional, modules

from .op_statements import OP_STATEMENTS
from .programs import Program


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


@pytest.mark.parametrize(
    "seeds", [range(15), pytest.param(range(15, 60), marks=pytest.mark.slow)], ids=["few", "more"]
)
@pytest.mark.parametrize("name", OP_STATEMENTS)
def test_random_programs_match_the_formula(backend, device, name, seeds):
    for seed in seeds:
        check_program(name, seed * len(OP_STATEMENTS) + list(OP_STATEMENTS).index(name), device)


def test_every_public_op_has_a_statement():
    names = {re.sub(r"\dd$", "", name) for name in (*functional.__all__, *modules.__all__)}
    assert names <= OP_STATEMENTS.keys()
