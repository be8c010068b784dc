"""Choose a new alpha's device, dtype and ``requires_grad`` from the layers around it."""

from itertools import chain

import torch
from torch import nn

from .._fusion.op_registry import CONVOLUTIONS
from .._torch_compat import get_offload_hook
from .model_index import ModelIndex, Predicate, Slot
from .plan import Target

_LAYERS = (nn.Linear, *CONVOLUTIONS)
_NOT_LAYERS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


def infer_requires_grad(index: ModelIndex, target: Target) -> bool:
    """Whether the nearest convolution or linear layer is trainable at every use of ``target``.

    Normalization layers count only in a model without those, since they are often frozen alone.
    """
    layers = _find_nearest(index, target.slots, _is_layer, _has_parameters)
    return all(
        any(p.requires_grad for name, p in layer.named_parameters() if name != "bias")
        for layer in layers
    )


def infer_device_and_dtype(
    index: ModelIndex, target: Target
) -> tuple[torch.device | None, torch.dtype]:
    """Return the device on which the nearest layer runs, and its dtype or float32 if wider."""
    replaced = target.replaced_module
    if replaced is not None and _has_parameters(replaced):  # Such as nn.PReLU.
        return _get_device_and_dtype(replaced)
    options: dict[nn.Module, tuple[torch.device, torch.dtype]] = {}
    for slot in target.slots:
        if modules := _find_nearest(index, [slot], _has_parameters, _has_buffers):
            options.setdefault(slot.parent, _get_device_and_dtype(modules[0]))
    if len({device for device, _ in options.values()}) > 1:
        parent, name = target.slots[0]
        raise ValueError(
            f"convert: {index.describe_module(parent)} shares its activation {name!r} with a "
            "module on another device. Pass share_alpha=False"
        )
    return next(iter(options.values()), (None, torch.float32))


def _get_device_and_dtype(module: nn.Module) -> tuple[torch.device, torch.dtype]:
    tensor = next(chain(module.parameters(recurse=False), module.buffers(recurse=False)))
    hook = get_offload_hook(module)
    device = tensor.device if hook is None else torch.device(hook.execution_device)
    return device, torch.float64 if tensor.dtype == torch.float64 else torch.float32


def _find_nearest(index: ModelIndex, slots: list[Slot], *predicates: Predicate) -> list[nn.Module]:
    """Return the matches of the first predicate that has any."""
    for predicate in predicates:
        if matches := [match for slot in slots for match in index.find_nearest(slot, predicate)]:
            return matches
    return []


def _is_layer(module: nn.Module) -> bool:
    if isinstance(module, _LAYERS + _NOT_LAYERS):
        return isinstance(module, _LAYERS)
    # Other libraries' layers, such as transformers' Conv1D, are recognized by their weight.
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    return weight is not None and not nn.parameter.is_lazy(weight) and weight.dim() > 1


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(recurse=False), None) is not None


def _has_buffers(module: nn.Module) -> bool:
    return any(buffer.is_floating_point() for buffer in module.buffers(recurse=False))
