"""Small networks that use every op, and the float64 oracle that they are compared with."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import talu_cuda
from talu_cuda import BatchNormTaLU2d, TaLU


class ManualBlocks(nn.Module):
    """Written with the package's own modules and functions."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1, bias=False)
        self.first = BatchNormTaLU2d(4, num_parameters=4)
        self.second = BatchNormTaLU2d(4)
        self.mix = nn.Conv2d(4, 4, 1)
        self.act = TaLU(inplace=True)
        self.bias = nn.Parameter(torch.zeros(4))
        self.alpha = nn.Parameter(torch.ones(4))
        self.head = nn.Linear(4, 2)
        self.bias_talu, self.add_talu = talu_cuda.bias_talu, talu_cuda.add_talu

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(self.conv(x))
        x = self.act(self.mix(self.second(x, x)))
        x = self.add_talu(self.bias_talu(x, self.bias, self.alpha), x, 0.5)
        return self.head(x.mean((2, 3)))


class ResidualBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 1, bias=False)
        self.bn = nn.BatchNorm2d(4)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        out = self.bn(self.conv(x))
        out += x
        return self.relu(out)


def build_relu_network() -> nn.Sequential:
    """A typical ReLU network, of built-in layers."""
    return nn.Sequential(
        nn.Conv2d(3, 4, 1, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        ResidualBlock(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 4),
        nn.ReLU(),
        nn.Linear(4, 2),
    )


def build_fused_network() -> nn.Module:
    return talu_cuda.fuse(talu_cuda.convert(build_relu_network()))


BUILDERS: dict[str, Callable[[], nn.Module]] = {
    "manual": ManualBlocks,
    "fused": build_fused_network,
}


def randomize_parameters[M: nn.Module](model: M) -> M:
    """Move every weight, alpha and statistic off its default, which could hide a bug."""
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.dim() == 1:
                tensor.uniform_(0.3, 0.9)
        for name, tensor in model.named_parameters():
            if name.endswith("bias"):
                tensor.sub_(0.7)
    return model


def make_images(model: nn.Module, batch_size: int = 4, image_size: int = 3) -> Tensor:
    """A batch on the model's device, in its dtype."""
    return torch.randn(batch_size, 3, image_size, image_size).to(next(model.parameters()))


def compute_talu(x: Tensor, alpha: Tensor | float) -> Tensor:
    if isinstance(alpha, Tensor):
        alpha = alpha.reshape(-1, *[1] * (x.dim() - 2))
    return torch.where(x > 0, x, alpha * x.tanh())


def make_oracle(model: nn.Module) -> nn.Module:
    """A float64 copy that runs the built-in BatchNorm and the formula, and no talu_cuda op."""
    model = copy.deepcopy(model).double()
    for module in model.modules():
        if isinstance(module, TaLU):
            module.forward = partial(lambda act, x: compute_talu(x, act.alpha), module)
        elif isinstance(module, ManualBlocks):
            module.bias_talu = lambda x, bias, alpha: compute_talu(x + bias[:, None, None], alpha)
            module.add_talu = lambda x, other, alpha: compute_talu(x + other, alpha)
    return model


def run_training_step(
    model: nn.Module, x: Tensor, call: Callable[[Tensor], Tensor] | None = None
) -> dict[str, Tensor]:
    """Everything that a forward and backward pass produces. ``call`` replaces ``model``."""
    model.zero_grad()
    x = x.to(next(model.parameters()).dtype, copy=True).requires_grad_()
    output = (model if call is None else call)(x)
    output.square().sum().backward()
    return {"output": output.detach(), "input grad": x.grad, **get_trained_state(model)}


def get_trained_state(model: nn.Module) -> dict[str, Tensor]:
    """The parameters' gradients, and the buffers."""
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return grads | dict(model.named_buffers())


def assert_close(actual: object, expected: object, dtype: torch.dtype = torch.float64) -> None:
    """Compare tensors, or collections of them, as closely as a few layers in ``dtype`` allow."""
    tolerance = {torch.float64: 1e-10, torch.float32: 3e-5}[dtype]
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False)
