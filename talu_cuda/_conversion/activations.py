"""Which modules and functions are activations."""

import re
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..modules import TaLU

type ModuleClass = type[nn.Module]

_RECTIFIERS: dict[ModuleClass, str] = {
    nn.ReLU: "relu",
    nn.ReLU6: "relu6",
    nn.LeakyReLU: "leaky_relu",
    nn.PReLU: "prelu",
    nn.RReLU: "rrelu",
    nn.ELU: "elu",
    nn.CELU: "celu",
    nn.SELU: "selu",
    nn.GELU: "gelu",
    nn.SiLU: "silu",
    nn.Mish: "mish",
    nn.Hardswish: "hardswish",
}
# These usually compute a gate or bound an output, so a model is expected to keep them.
GATES: dict[ModuleClass, str] = {
    nn.Sigmoid: "sigmoid",
    nn.Hardsigmoid: "hardsigmoid",
    nn.LogSigmoid: "logsigmoid",
    nn.Tanh: "tanh",
    nn.Hardtanh: "hardtanh",
    nn.Softplus: "softplus",
    nn.Softsign: "softsign",
    nn.Hardshrink: "hardshrink",
    nn.Softshrink: "softshrink",
    nn.Tanhshrink: "tanhshrink",
    nn.Threshold: "threshold",
}
FUNCTION_NAMES = _RECTIFIERS | GATES

# Other libraries' rectifiers, such as `GELUActivation` and `HardSwish`, have no common base class.
_RECTIFIER_CLASS_NAME = re.compile("ELU|[RG]e[Ll][Uu]|Si[Ll][Uu]|[Ss]wish|Mish")


class Activation(NamedTuple):
    """A callable that computes ``module_class``'s function."""

    module_class: ModuleClass
    inplace: bool


ACTIVATIONS_BY_NAME = {
    name + suffix: Activation(module_class, inplace=bool(suffix))
    for module_class, name in FUNCTION_NAMES.items()
    for suffix in ("", "_")
}
_ACTIVATIONS_BY_ID = {
    id(function): activation
    for name, activation in ACTIVATIONS_BY_NAME.items()
    for namespace in (functional, torch, Tensor)
    if (function := getattr(namespace, name, None))
}


def identify_activation(value: Any) -> Activation | None:
    """Recognize an activation function of torch, a ``partial`` of one, or a built-in module."""
    if type(value) in FUNCTION_NAMES:
        return Activation(type(value), bool(getattr(value, "inplace", False)))
    if type(value) is partial and not value.args and (inner := identify_activation(value.func)):
        return inner._replace(inplace=bool(value.keywords.get("inplace", inner.inplace)))
    return _ACTIVATIONS_BY_ID.get(id(value))


def get_builtin_class(module: nn.Module) -> ModuleClass | None:
    """Return the activation class of ``torch.nn`` that ``module`` is an instance of, if any."""
    return next((cls for cls in type(module).__mro__ if cls in FUNCTION_NAMES), None)


def is_activation_module(module: nn.Module) -> bool:
    """Whether ``module`` is an activation other than TaLU, and contains no other layer."""
    return all(map(_resembles_activation, module.modules()))


def _resembles_activation(module: nn.Module) -> bool:
    if isinstance(module, TaLU):
        return False
    if get_builtin_class(module):
        return True
    tensors = chain(module.parameters(), module.buffers())
    return bool(_RECTIFIER_CLASS_NAME.search(type(module).__name__)) and all(
        tensor.shape.numel() == 1 for tensor in tensors
    )


def has_patched_forward(module: nn.Module) -> bool:
    """Whether the instance overrides ``forward``. accelerate's device placement does not count."""
    attributes = vars(module)
    forward = attributes.get("_old_forward", attributes.get("forward"))
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward
