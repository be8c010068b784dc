"""Helpers that the conversion tests share."""

import copy
import pickle

import cloudpickle
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from talu_cuda import TaLU, convert

over_copy_functions = pytest.mark.parametrize(
    "copy_model",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: pickle.loads(cloudpickle.dumps(model)),
    ],
    ids=["deepcopy", "pickle", "cloudpickle"],
)


def get_talus(model: nn.Module) -> dict[str, TaLU]:
    return {name: module for name, module in model.named_modules() if isinstance(module, TaLU)}


def compute_talu(x: torch.Tensor, alpha: float | torch.Tensor = 1.0) -> torch.Tensor:
    return torch.where(x > 0, x, alpha * x.tanh())


class ReluAsTalu(TorchFunctionMode):
    """The oracle: in an unconverted model, every ReLU call computes TaLU's formula instead."""

    def __init__(self, alpha: float) -> None:
        super().__init__()
        self.alpha = alpha

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name not in ("relu", "relu_"):
            return func(*args, **kwargs)
        x = args[0] if args else kwargs["input"]
        output = compute_talu(x.clone(), self.alpha)
        return x.copy_(output) if name == "relu_" or kwargs.get("inplace") else output


def assert_raises_without_mutation(model: nn.Module, error: type, match: str, **options) -> None:
    def get_structure():
        modules = model.named_modules(remove_duplicate=False)
        return [(name, module, type(module), list(vars(module))) for name, module in modules]

    before = get_structure()
    with pytest.raises(error, match=match):
        convert(model, **options)
    assert get_structure() == before


def get_warning_lines(model: nn.Module, **options) -> list[str]:
    """Convert ``model``, and return the lines of the only warning."""
    with pytest.warns(UserWarning) as caught:
        convert(model, **options)
    (warning,) = caught
    assert warning.filename == __file__
    return [line.strip() for line in str(warning.message).splitlines()]
