"""A network case's data, and each implementation's training or inference step."""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import talu_cuda
from talu_cuda import reference

from . import implementations
from .cases import DTYPES, Case, make_random_input
from .networks import build_network, disable_dropout, find_activation_types
from .timing import Sample, Step

# Rounding errors grow with depth. The logits of another activation differ by about 1.
TOLERANCES = {"fp32": 2e-2, "bf16": 0.2}


class _BuiltinTaLU(nn.Module):
    """TaLU with a trainable alpha, computed by a function of built-in ops."""

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function
        self.alpha = nn.Parameter(torch.ones(1))

    def forward(self, input: Tensor) -> Tensor:
        return self.function(input, self.alpha.to(input.dtype))


class ModelTrial:
    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device = case, device
        self.tolerance = TOLERANCES[case.dtype]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self._original = build_network(case.op, case.shape)
            labels = torch.randint(10, case.shape[:1]).to(device)
        is_channels_last = case.layout == "channels-last"
        memory_format = torch.channels_last if is_channels_last else torch.contiguous_format
        self._original.to(device, memory_format=memory_format)  # type: ignore[call-overload]
        disable_dropout(self._original.train(case.mode != "no-grad"))
        images = make_random_input(case, torch.Generator(device).manual_seed(0)).float()
        # With two steps per iteration the host runs ahead of the GPU, as it does in training.
        self._input_pool = [Sample((images, labels))] * (2 if device.type == "cuda" else 1)

    def make_step(self, name: str) -> Step:
        return self._make_step(name, is_training=self.case.mode == "train")

    @torch.no_grad()
    def compute_expected(self) -> tuple[Tensor, ...]:
        """The logits of the network with the one-liner."""
        return self._make_step("one-liner", is_training=False).run_once()

    def get_noise_floor(self, expected: Tensor) -> float:
        return torch.finfo(torch.float32).tiny  # Some networks initialize their logits to zero.

    def _make_step(self, name: str, *, is_training: bool) -> Step:
        model = self._build_model(implementations.get_base_name(name))
        network = implementations.compile_if_prefixed(name, model)
        enabled = self.case.dtype == "bf16"
        autocast = partial(torch.autocast, self.device.type, DTYPES["bf16"], enabled)

        def compute_logits(images: Tensor, _: Tensor) -> Tensor:
            with autocast():
                output = network(images)
            return output[0] if isinstance(output, tuple) else output  # Auxiliary heads follow.

        if not is_training:
            return Step(self._input_pool, compute_logits)
        # The update costs the same at any learning rate, and 0 keeps the shared weights constant.
        optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)

        def run_training_step(images: Tensor, labels: Tensor) -> Tensor:
            logits = compute_logits(images, labels)
            F.cross_entropy(logits.float(), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            return logits.detach()

        return Step(self._input_pool, run_training_step)

    def _build_model(self, base_name: str) -> nn.Module:
        shared_weights = {id(parameter): parameter for parameter in self._original.parameters()}
        model = copy.deepcopy(self._original, shared_weights)
        if base_name in ("relu", "original"):
            return model
        types = find_activation_types(model)
        model = talu_cuda.convert(model, types=types, functional=True)
        activation_paths = [
            path
            for path, module in model.named_modules(remove_duplicate=False)
            if type(module) in (*types, talu_cuda.TaLU)
        ]
        if not activation_paths:
            raise ValueError(f"{self.case.op} has no activation that `convert` replaces")
        match base_name:
            case "talu":
                return talu_cuda.fuse(model)
            case "recompute":
                return talu_cuda.fuse(model, recompute=True)
            case "unfused":
                return model
            case "one-liner" | "twin":
                is_reference = base_name == "twin"
                function = reference.talu if is_reference else implementations.apply_one_liner
                for path in activation_paths:
                    model.set_submodule(path, _BuiltinTaLU(function).to(self.device))
                return model
        raise ValueError(f"{self.case.op} has no implementation {base_name!r}")
