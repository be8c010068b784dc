"""``recompute=True``: a layer saves a handle instead of a fused op's output."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from .._ops.recompute import save_tensor
from .._torch_compat import can_push_saved_tensor_hooks, get_version, get_view_base

type RecomputeFn = Callable[[], Tensor]


class _Output:
    def __init__(self, tensor: Tensor, recompute_fn: RecomputeFn) -> None:
        self.reference: Callable[[], Any] = weakref.ref(tensor)
        self.version, self.recompute_fn = get_version(tensor), recompute_fn

    def pack(self, tensor: Tensor) -> RecomputeFn:
        base = get_view_base(tensor)
        if base is not self.reference() or tensor.dtype != base.dtype:
            return save_tensor(tensor)
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: self.recompute_fn().as_strided(*view)


class Recomputation:
    """The outputs that can be recomputed: those of fused ops since unknown code last ran."""

    def __init__(self) -> None:
        self._outputs: dict[int, _Output] = {}

    def clear(self) -> None:
        self._outputs.clear()

    def register_recompute_fn(self, tensor: Tensor, recompute_fn: RecomputeFn) -> None:
        self._outputs[id(tensor)] = _Output(tensor, recompute_fn)

    def retain_output(self, tensor: Any) -> None:
        """Note that another op saves ``tensor``, so that recomputing it would free nothing."""
        if (output := self._find_output(tensor)) is not None:
            output.recompute_fn = save_tensor(tensor)

    def call_with_handles(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call ``function``, which overwrites no argument and saves a handle for a known one."""
        for argument in args:
            if isinstance(argument, Tensor):
                output = self._find_output(get_view_base(argument))
                if output is not None and can_push_saved_tensor_hooks():
                    with saved_tensors_hooks(output.pack, _unpack):
                        return function(*args)
        return function(*args)

    def call_dropout(self, function: Callable[[Tensor], Tensor], input: Tensor, p: float) -> Tensor:
        """Call a dropout. If its input can be recomputed, so can its output, from the mask."""
        source = self._find_output(input)
        if source is None or not can_push_saved_tensor_hooks():
            return function(input)
        factors: list[RecomputeFn] = []

        def pack(tensor: Tensor) -> RecomputeFn:
            if tensor.requires_grad:
                return save_tensor(tensor)
            # CUDA's fused kernel saves the mask. The others save it scaled, in the input's dtype.
            mask, dtype = tensor.bool(), tensor.dtype
            if dtype is torch.bool:
                factors.append(lambda: mask)
            else:
                factors.append(lambda: mask.to(dtype).div_(1 - p))
            return factors[-1]

        def recompute_output() -> Tensor:
            output, factor = source.recompute_fn(), factors[0]()
            # A product keeps the strides, which the views in `_Output.pack` rely on.
            return (
                (output * factor).mul_(1 / (1 - p))
                if factor.dtype is torch.bool
                else output * factor
            )

        with saved_tensors_hooks(pack, _unpack):
            output = function(input)
        if len(factors) == 1:
            self.register_recompute_fn(output, recompute_output)
        return output

    def _find_output(self, tensor: Any) -> _Output | None:
        output = self._outputs.get(id(tensor))
        if output is None or output.reference() is not tensor:
            return None
        return output if get_version(tensor) == output.version else None


def _unpack(recompute_fn: RecomputeFn) -> Tensor:
    with torch.no_grad():
        return recompute_fn()
