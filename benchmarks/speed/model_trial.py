"""A network case's data, and each implementation's training or inference step."""

import copy
import re
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import talu_cuda
from talu_cuda import reference

from . import implementations
from .cases import Case
from .networks import ACTIVATION_NAMES, build_network
from .timing import Sample, Step

# Rounding errors grow with depth. The output with another activation differs by about 1.
TOLERANCES = {"fp32": 2e-2, "bf16": 0.2}


class _BuiltinTaLU(nn.Module):
    """TaLU with a trainable alpha, computed by a function of built-in ops."""

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function
        self.alpha = nn.Parameter(torch.ones(1))

    def forward(self, input: Tensor) -> Tensor:
        return self.function(input, self.alpha.to(input.dtype))


# Each takes the `inplace` of the activation that it replaces.
_REPLACEMENTS: dict[str, Callable[[Any], nn.Module]] = {
    "elu": lambda inplace: nn.ELU(inplace=inplace),
    "one-liner": lambda _: _BuiltinTaLU(implementations.apply_one_liner),
    "twin": lambda _: _BuiltinTaLU(reference.talu),
}


class ModelTrial:
    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device = case, device
        self.tolerance = TOLERANCES[case.dtype]
        torch.manual_seed(0)
        self._original, inputs = build_network(case.op, case.shape)
        self._original.to(device).train(case.mode != "no-grad")
        for module in self._original.modules():
            if type(module).__name__ in ("Dropout", "Dropout2d", "DropPath", "StochasticDepth"):
                module.eval()
        if case.layout == "channels-last":
            self._original.to(memory_format=torch.channels_last)
            inputs[0] = inputs[0].contiguous(memory_format=torch.channels_last)
        self.inputs = tuple(input.detach().to(device) for input in inputs)
        # With two steps per iteration the host runs ahead of the GPU, as it does in training.
        self._input_pool = [Sample(self.inputs)] * (2 if device.type == "cuda" else 1)
        self.activation = ""  # The original's, once a model has been converted.

    def make_step(self, name: str) -> Step:
        model = self.build_model(implementations.get_base_name(name))
        forward = partial(self.run_forward, implementations.compile_if_prefixed(name, model))
        if self.case.mode != "train":
            return Step(self._input_pool, forward)
        # The update costs the same at any learning rate, and 0 keeps the shared weights constant.
        optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)

        def run_training_step(*inputs: Tensor) -> Tensor:
            output = forward(*inputs)
            output.float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            return output.detach()

        return Step(self._input_pool, run_training_step)

    def run_forward(self, network: Callable[..., Any], *inputs: Tensor) -> Tensor:
        """The first tensor of the network's output. `inputs` default to the case's."""
        with torch.autocast(self.device.type, torch.bfloat16, self.case.dtype == "bf16"):
            output = network(*inputs or self.inputs)
        while not isinstance(output, Tensor):
            output = next(iter(output.values() if isinstance(output, Mapping) else output))
        return output

    @torch.no_grad()
    def compute_expected(self) -> tuple[Tensor, ...]:
        """The output of the network with the one-liner."""
        return (self.run_forward(self.build_model("one-liner")),)

    def get_noise_floor(self, expected: Tensor) -> float:
        return torch.finfo(torch.float32).tiny  # Some networks initialize their logits to zero.

    def build_model(self, base_name: str) -> nn.Module:
        shared_weights = {id(parameter): parameter for parameter in self._original.parameters()}
        model = copy.deepcopy(self._original, shared_weights)
        if base_name in ("relu", "original"):
            return model
        # A class of torch.nn also matches the calls of its function.
        types = {getattr(nn, name) for name in ACTIVATION_NAMES if hasattr(nn, name)}
        types |= {type(m) for m in model.modules() if type(m).__name__ in ACTIVATION_NAMES}
        with warnings.catch_warnings(action="ignore"):  # About gates, which stay as they are.
            model = talu_cuda.convert(model, types=tuple(types), functional=True)
        modules = model.named_modules(remove_duplicate=False)
        paths = [path for path, module in modules if type(module) in (*types, talu_cuda.TaLU)]
        if not paths:
            raise ValueError(f"{self.case.op} has no activation that `convert` replaces")
        self.activation = " + ".join(sorted(set(map(self._get_activation_name, paths))))
        if base_name in ("talu", "recompute"):
            return talu_cuda.fuse(model, recompute=base_name == "recompute")
        if base_name != "unfused":
            for path in paths:
                inplace = model.get_submodule(path).inplace
                model.set_submodule(path, _REPLACEMENTS[base_name](inplace).to(self.device))
        return model

    def _get_activation_name(self, path: str) -> str:
        """What the original has at `path`. `convert` names a call's TaLU after its function."""
        parent_path, _, child_name = path.rpartition(".")
        activation = getattr(self._original.get_submodule(parent_path), child_name, child_name)
        if isinstance(activation, nn.Module):
            return type(activation).__name__
        text = re.sub(r"_\d*", "", str(activation))
        return next((name for name in ACTIVATION_NAMES if name.lower() in text), "original")
