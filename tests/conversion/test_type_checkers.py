"""Under a type checker's decorator, functional=True converts or changes nothing."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from .support import assert_raises_without_mutation
from .test_functional import convert_and_check

beartype = pytest.importorskip("beartype").beartype
jaxtyping = pytest.importorskip("jaxtyping")

Features = jaxtyping.Float[torch.Tensor, "batch 4"]


class TypeChecked(nn.Module):
    @jaxtyping.jaxtyped(typechecker=beartype)
    def forward(self, x: Features) -> Features:
        return F.relu(x) * 2


def test_type_checked_forward_is_converted_and_still_checked():
    model = convert_and_check(TypeChecked())
    with pytest.raises(jaxtyping.TypeCheckError):
        model(torch.ones(2, 3))
    assert TypeChecked()(-torch.ones(2, 4)).min() == 0


class Beartyped(nn.Module):
    @beartype
    def forward(self, x: torch.Tensor):
        return F.relu(x)


def test_decorator_that_cannot_be_copied_raises():
    message = "the decorator of Beartyped.forward holds it in"
    assert_raises_without_mutation(Beartyped(), ValueError, message, functional=True)
