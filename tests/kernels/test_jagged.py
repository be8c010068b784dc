"""`talu` on a jagged nested tensor equals `talu` on each of its components."""

import pytest
import torch
from torch.testing import assert_close

from talu_cuda import reference, talu

from . import oracle
from .cases import compute_gradients

pytestmark = pytest.mark.usefixtures("backend")


def make_jagged(device):
    values = torch.randn(7, 3, 4, device=device, dtype=torch.float64, requires_grad=True)
    offsets = torch.tensor([0, 2, 2, 7], device=device)
    return values, torch.nested.nested_tensor_from_jagged(values * 1, offsets, max_seqlen=5)


@pytest.mark.parametrize("function", [talu, reference.talu], ids=["functional", "reference"])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(("alpha_shape", "dim"), [((1,), 1), ((4,), -1), ((3, 1), 2)])
def test_values_and_gradients(device, function, inplace, alpha_shape, dim):
    values, input = make_jagged(device)
    alpha = values.new_empty(alpha_shape).uniform_(-1, 2).requires_grad_()
    output, expected = function(input, alpha, inplace, dim), oracle.one_liner(values, alpha)
    assert (output is input) == inplace
    assert output.shape == input.shape
    assert output._maybe_max_seqlen == 5
    leaves, grad = {"values": values, "alpha": alpha}, torch.randn_like(values)
    assert_close(output.values(), expected)
    assert_close(
        compute_gradients(output.values(), leaves, grad), compute_gradients(expected, leaves, grad)
    )


def test_a_transposed_input(device):
    values, input = make_jagged(device)
    alpha = values.new_tensor([0.5, -1, 2])
    output = talu(input.transpose(1, 2), alpha).transpose(1, 2)
    assert_close(output.values(), oracle.one_liner(values, alpha.view(-1, 1)))


@pytest.mark.parametrize(
    ("size", "dim", "error", "message"),
    [
        (3, 0, ValueError, "batch or its ragged dimension"),
        (7, 1, ValueError, "batch or its ragged dimension"),
        (7, -3, ValueError, "batch or its ragged dimension"),
        (4, 2, ValueError, "3 along dim 2"),
        (4, 4, IndexError, "dim 4 is out of range"),
    ],
)
def test_an_alpha_that_does_not_fit(device, size, dim, error, message):
    values, input = make_jagged(device)
    with pytest.raises(error, match=message):
        talu(input, values.new_ones(size), dim=dim)
