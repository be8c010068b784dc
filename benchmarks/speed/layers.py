"""Each implementation of a layer op, as a function of its full-size inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import talu_cuda
from talu_cuda import functional, reference

from .cases import Case
from .implementations import apply_one_liner

type Layer = Callable[..., Tensor]

MOMENTUM, EPS = 0.1, 1e-5
GROUP_COUNT = 32


@dataclass(frozen=True)
class LayerState:
    """One implementation's copy of the parameters and buffers. An op uses only some of them."""

    weight: nn.Parameter  # Of the convolution or linear layer.
    bias: nn.Parameter
    norm_weight: nn.Parameter
    norm_bias: nn.Parameter
    alpha: nn.Parameter
    running_mean: Tensor
    running_var: Tensor


def build_layer(base_name: str, case: Case, state: LayerState) -> Layer:
    if case.op == "gated-packed":
        gated = build_layer(base_name, case.replace_stages(case.stages[1:]), state)
        return lambda packed: gated(*packed.chunk(2, dim=1))

    alpha, inplace = state.alpha, case.inplace
    # The case's input is a leaf. InstanceNorm returns a view, where in place is slower.
    relu_inplace = case.stages[0] not in ("act", "instance-norm")
    activations: dict[str, Layer] = {
        "one-liner": lambda x: apply_one_liner(x, alpha),
        "relu": torch.relu_ if relu_inplace else lambda x: F.relu(x),
        "elu": F.elu_ if relu_inplace else lambda x: F.elu(x),
        "prelu": lambda x: F.prelu(x, alpha),
        "silu": F.silu,
        "leaky relu": F.leaky_relu,
    }
    match base_name:
        case "talu" if case.op == "talu":
            talu = talu_cuda.talu
            return lambda x: talu(x, alpha, inplace)
        case "talu" | "op":
            function = _bind_fused_function(functional, case, state)
            return function or build_layer("fused", case, state)
        case "twin" if function := _bind_fused_function(reference, case, state):
            return function
        case "module" if case.op == "talu":
            return _build_talu_module(case, state)
        case "module":
            block = _get_class_for_rank(talu_cuda, "BatchNormTaLU", case)(case.shape[1])
            block.bn, block.act = _build_batch_norm(case, state), _build_talu_module(case, state)
            return block
        case "fused":
            return talu_cuda.fuse(_compose_modules(case, state, _build_talu_module(case, state)))
        case "unfused":
            return _compose_modules(case, state, _build_talu_module(case, state))
        case "unfolded":
            matmul = _build_matmul(case, state)
            remainder = build_layer("talu", case.replace_stages(case.stages[1:]), state)
            return lambda x: remainder(matmul(x))
        case _ if base_name in activations:
            return _compose_functions(case, state, activations[base_name])
        case "native relu":
            return _compose_functions(case, state, activations["relu"], _run_native_batch_norm)
        case "relu module":
            return _compose_modules(case, state, nn.ReLU(relu_inplace))
        case "prelu module":
            prelu = nn.PReLU(len(alpha))
            prelu.weight = alpha
            return prelu
    raise ValueError(f"{case.op} has no implementation {base_name!r}")


def _get_batch_norm_args(case: Case, state: LayerState) -> tuple[Any, ...]:
    tensors = (state.running_mean, state.running_var, state.norm_weight, state.norm_bias)
    return (*tensors, case.mode == "train", MOMENTUM, EPS)


def _get_group_norm_args(case: Case, state: LayerState) -> tuple[Any, ...]:
    channels = case.shape[1]
    group_count = channels if case.op == "instance-norm" else math.gcd(channels, GROUP_COUNT)
    return (group_count, state.norm_weight, state.norm_bias, EPS)


def _bind_fused_function(ops: ModuleType, case: Case, state: LayerState) -> Layer | None:
    """The op from `functional` or `reference`, or None if only `fuse` provides it."""
    weight, bias, alpha = state.weight, state.bias, state.alpha
    norm_args, group_args = _get_batch_norm_args(case, state), _get_group_norm_args(case, state)
    functions: dict[str, Layer] = {
        "talu": lambda x: ops.talu(x, alpha),
        "bias": lambda x: ops.bias_talu(x, bias, alpha),
        "add": lambda x, other: ops.add_talu(x, other, alpha),
        "norm": lambda x: ops.batch_norm_talu(x, *norm_args, alpha=alpha),
        "norm-add": lambda x, other: ops.batch_norm_talu(
            x, *norm_args, alpha=alpha, residual=other
        ),
        "talu-norm": lambda x: ops.talu_batch_norm(x, *norm_args, alpha=alpha),
        "group-norm": lambda x: ops.group_norm_talu(x, *group_args, alpha=alpha),
        "instance-norm": lambda x: ops.group_norm_talu(x, *group_args, alpha=alpha),
        "gated": lambda gate, up: ops.gated_talu(gate, up, alpha),
        "conv": lambda x: ops.bias_talu(F.conv2d(x, weight, padding=1), bias, alpha),
        "linear": lambda x: ops.bias_talu(F.linear(x, weight), bias, alpha),
    }
    return functions.get(case.op)


def _run_native_batch_norm(x: Tensor, mean: Tensor, var: Tensor, *args: Any) -> Tensor:
    """F.batch_norm without cuDNN."""
    weight, bias, *settings = args
    return torch.native_batch_norm(x, weight, bias, mean, var, *settings)[0]


def _compose_functions(
    case: Case, state: LayerState, activation: Layer, batch_norm: Layer = F.batch_norm
) -> Layer:
    """The op's stages as separate built-in functions."""
    if case.op == "talu":
        return activation
    weight, bias, norm_args = state.weight, state.bias, _get_batch_norm_args(case, state)
    _, norm_weight, norm_bias, _ = group_args = _get_group_norm_args(case, state)
    stages: dict[str, Layer] = {
        "conv": lambda x, _: F.conv2d(x, weight, bias, padding=1),
        "linear": lambda x, _: F.linear(x, weight, bias),
        "bias": lambda x, _: x + bias,
        "norm": lambda x, _: batch_norm(x, *norm_args),
        "group-norm": lambda x, _: F.group_norm(x, *group_args),
        "instance-norm": lambda x, _: F.instance_norm(
            x, weight=norm_weight, bias=norm_bias, eps=EPS
        ),
        "add": torch.add if case.op == "add" else lambda x, other: x.add_(other),
        "act": lambda x, _: activation(x),
        "mul": torch.mul,
        "pool": lambda x, _: F.max_pool2d(x, 2),
    }
    if "frozen" in case.stages:
        frozen_norm = _build_frozen_batch_norm(case, state)
        stages["frozen"] = lambda x, _: frozen_norm(x)
    chain = [stages[stage] for stage in case.stages]

    def run_stages(x: Tensor, other: Tensor | None = None) -> Tensor:
        for stage in chain:
            x = stage(x, other)
        return x

    return run_stages


class _ResidualBlock(nn.Module):
    def __init__(self, norm: nn.Module | None, act: nn.Module) -> None:
        super().__init__()
        self.norm, self.act = norm, act

    def forward(self, x: Tensor, other: Tensor) -> Tensor:
        if self.norm is not None:
            x = self.norm(x)
        return self.act(x + other)


class _GatedBlock(nn.Module):
    def __init__(self, act: nn.Module) -> None:
        super().__init__()
        self.act = act

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.act(gate) * up


def _compose_modules(case: Case, state: LayerState, activation: nn.Module) -> nn.Module:
    """The op's stages as a model holds them before `fuse`."""
    builders: dict[str, Callable[[Case, LayerState], nn.Module]] = {
        "conv": _build_matmul,
        "norm": _build_batch_norm,
        "group-norm": _build_per_sample_norm,
        "instance-norm": _build_per_sample_norm,
        "frozen": _build_frozen_batch_norm,
        "act": lambda *_: activation,
        "pool": lambda *_: nn.MaxPool2d(2),
    }
    if "mul" in case.stages:
        return _GatedBlock(activation)
    if "add" in case.stages:
        norm = None if case.op == "add" else builders[case.stages[0]](case, state)
        return _ResidualBlock(norm, activation)
    return nn.Sequential(*(builders[stage](case, state) for stage in case.stages))


def _get_class_for_rank(package: ModuleType, prefix: str, case: Case) -> Any:
    """The 1d, 2d or 3d class that accepts the case's input."""
    return getattr(package, f"{prefix}{max(len(case.shape) - 2, 1)}d")


def _build_talu_module(case: Case, state: LayerState) -> talu_cuda.TaLU:
    activation = talu_cuda.TaLU(len(state.alpha), inplace=case.inplace)
    activation.alpha = state.alpha
    return activation


def _build_matmul(case: Case, state: LayerState) -> nn.Module:
    channels = case.shape[1]
    layer = (
        nn.Conv2d(channels, channels, 3, padding=1, device="meta")
        if "conv" in case.stages
        else nn.Linear(channels, channels, device="meta")
    )
    layer.weight, layer.bias = state.weight, state.bias
    return layer


def _build_batch_norm(case: Case, state: LayerState) -> nn.Module:
    norm_class = _get_class_for_rank(nn, "BatchNorm", case)
    norm = norm_class(case.shape[1], EPS, MOMENTUM, device=state.running_mean.device)
    norm.weight, norm.bias = state.norm_weight, state.norm_bias
    norm.running_mean, norm.running_var = state.running_mean, state.running_var
    return norm.train(case.mode == "train")


def _build_per_sample_norm(case: Case, state: LayerState) -> nn.Module:
    norm = nn.GroupNorm(_get_group_norm_args(case, state)[0], case.shape[1], EPS)
    if case.op == "instance-norm":
        norm = _get_class_for_rank(nn, "InstanceNorm", case)(case.shape[1], EPS, affine=True)
    norm.weight, norm.bias = state.norm_weight, state.norm_bias
    return norm


def _build_frozen_batch_norm(case: Case, state: LayerState) -> nn.Module:
    from torchvision.ops import FrozenBatchNorm2d  # Slow to import.

    norm = FrozenBatchNorm2d(case.shape[1], EPS)
    norm.weight, norm.bias = state.norm_weight.detach(), state.norm_bias.detach()
    norm.running_mean, norm.running_var = state.running_mean, state.running_var
    return norm
