"""One call of any op on random operands, so that a property is stated once for all of them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

import talu_cuda
from talu_cuda._ops.chain import AFFINE, BATCH, GROUP, NORM_FIRST, RUNNING, TALU_FIRST, Chain, Norm
from talu_cuda._ops.runner import run_chain
from talu_cuda.functional import batch_norm_talu, gated_talu, group_norm_talu, talu_batch_norm

from . import oracle
from .bounds import DTYPES, Expected, check_all, get_opmath_dtype

ELEMENTWISE_OPS = ("talu", "talu_inplace", "bias_talu", "add_talu", "gated_talu")
NORM_OPS = (
    "norm",
    "norm_residual",
    "norm_eval",
    "norm_eval_residual",
    "talu_norm",
    "talu_norm_eval",
)
OPS = (*ELEMENTWISE_OPS, *NORM_OPS)
# The chains that only `fuse` reaches, through `run_chain`. They take a 4D input.
GROUP_OPS = ("group_norm", "group_norm_residual", "instance_norm", "instance_norm_residual")
BIAS_NORM_OPS = ("bias_norm", "bias_norm_eval", "bias_talu_norm", "bias_talu_norm_eval")
UNPOOLED_LAYER_OPS = (*BIAS_NORM_OPS, "bias_norm_residual", "affine", "affine_residual", *GROUP_OPS)
POOLED_OPS = tuple(f"{op}_pool" for op in (*BIAS_NORM_OPS, "affine"))
LAYER_OPS = (*UNPOOLED_LAYER_OPS, *POOLED_OPS)

FULL_SIZE_ARGUMENTS = ("input", "other", "up", "residual")
RUNNING_STATISTICS = ("running_mean", "running_var")

type Layout = Callable[[Tensor], Tensor]


def over_dtypes(dtypes: Iterable[torch.dtype] = DTYPES) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("dtype", dtypes, ids=lambda dtype: str(dtype).split(".")[1])


def over_ops(ops: Iterable[str] = OPS) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("op", ops)


def to_memory_order(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """The same values, dense, with the dimensions in memory in `order`, outermost first."""
    empty = torch.empty_permuted(
        tensor.shape, list(order), dtype=tensor.dtype, device=tensor.device
    )
    return empty.copy_(tensor)


def contiguous(tensor: Tensor) -> Tensor:
    return tensor.contiguous()


def channels_last(tensor: Tensor) -> Tensor:
    return to_memory_order(tensor, [0, *range(2, tensor.dim()), 1])


def copy_to_offset(tensor: Tensor, offset: int) -> Tensor:
    """A copy, `offset` elements into a buffer of NaN that reveals out-of-bounds reads."""
    buffer = tensor.new_full((offset + tensor.numel() + 64,), torch.nan)
    return buffer.as_strided(tensor.shape, tensor.stride(), offset).copy_(tensor)


over_layouts = pytest.mark.parametrize("layout", [contiguous, channels_last])
over_alphas = pytest.mark.parametrize("per_channel", [False, True], ids=["shared", "per_channel"])


def _talu_inplace(input: Tensor, **arguments: Any) -> Tensor:
    return talu_cuda.talu(input.clone(), inplace=True, **arguments)


def _gated_talu(input: Tensor, **arguments: Any) -> Tensor:
    return gated_talu(input, **arguments)


def _run_chain(
    op: str, input: Tensor, alpha: Tensor, on_output: Any = None, **arguments: Any
) -> Tensor:
    state = [arguments.pop(name, None) for name in RUNNING_STATISTICS]
    weight, bias = arguments.pop("weight"), arguments.pop("bias")
    if op.startswith("affine"):
        norm = Norm(AFFINE, weight, bias)
    elif op in GROUP_OPS:
        norm = Norm(GROUP, weight, bias, 1e-5, group_count=arguments.pop("num_groups"))
    else:
        norm = Norm(
            BATCH if arguments.pop("training") else RUNNING, weight, bias, 1e-5, *state, None, 0.1
        )
    order = TALU_FIRST if "talu_norm" in op else NORM_FIRST
    return run_chain(input, Chain(alpha, norm=norm, order=order, **arguments), on_output)


def _get_implementations(op: str) -> tuple[Callable[..., Tensor], Callable[..., Any]]:
    """The function under test and its oracle."""
    if op.startswith("affine"):
        return partial(_run_chain, op), oracle.affine
    if "norm" in op:
        formula = oracle.talu_batch_norm if "talu_norm" in op else oracle.batch_norm
        if op in LAYER_OPS:
            return partial(_run_chain, op), formula
        if op == "group_norm_talu":
            return group_norm_talu, formula
        return talu_batch_norm if "talu_norm" in op else batch_norm_talu, formula
    if op == "gated_talu":
        return _gated_talu, oracle.gated
    return _talu_inplace if op == "talu_inplace" else getattr(talu_cuda, op), oracle.elementwise


@dataclass(frozen=True)
class Case:
    """An op, its keyword arguments and the gradient that reaches its output."""

    op: str
    grad: Tensor
    arguments: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def replace_arguments(self, *, grad: Tensor | None = None, **arguments: Any) -> "Case":
        grad = self.grad if grad is None else grad
        return replace(self, grad=grad, arguments=self.arguments | arguments)

    def map_full_size(self, function: Layout) -> "Case":
        names = [name for name in FULL_SIZE_ARGUMENTS if name in self.arguments]
        return self.replace_arguments(
            grad=function(self.grad), **{n: function(self[n]) for n in names}
        )

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.arguments.items() if isinstance(value, Tensor)}

    def make_leaves(self) -> dict[str, Tensor]:
        """An alias of each differentiable argument that needs a gradient."""
        return {
            name: tensor.detach().requires_grad_()
            for name, tensor in self.get_tensors().items()
            if tensor.is_floating_point() and name not in RUNNING_STATISTICS
        }

    def copy_statistics(self) -> dict[str, Tensor]:
        """Copies of the running statistics that a call would update."""
        if not self.arguments.get("training"):
            return {}
        return {name: self[name].clone() for name in RUNNING_STATISTICS if self[name] is not None}

    def call(self, **arguments: Any) -> Tensor:
        return _get_implementations(self.op)[0](**self.arguments | arguments)

    def run(self) -> dict[str, Tensor]:
        """Forward and backward, keyed as the oracle is. The case itself does not change."""
        leaves, statistics = self.make_leaves(), self.copy_statistics()
        output = self.call(**leaves, **statistics)
        return (
            {"output": output.detach()} | compute_gradients(output, leaves, self.grad) | statistics
        )

    def compute_expected(self, **options: Any) -> dict[str, Expected]:
        formula, arguments = _get_implementations(self.op)[1], dict(self.arguments)
        if not arguments.pop("pool", False):
            return formula(self.grad, **arguments, **options)
        # Rounding decides between near ties, so max_pool2d routes the gradient by the rounded
        # outputs of the op without pooling. The expected output is the float64 maximum.
        with torch.enable_grad():
            unpooled = self.call(pool=False, **self.copy_statistics()).detach().requires_grad_()
            (grad,) = torch.autograd.grad(max_pool2d(unpooled, 2), unpooled, self.grad)
        results = formula(grad, **arguments, **options)
        output = results["output"]
        value, tolerance = max_pool2d(output.value, 2), max_pool2d(output.tolerance, 2)
        return results | {"output": Expected(value, tolerance, output.dtype)}

    def check(self, **options: Any) -> dict[str, Tensor]:
        __tracebackhide__ = True
        expected = self.compute_expected(**options)
        results = self.run()
        check_all(results, expected)
        return results


def compute_gradients(
    output: Any, leaves: dict[str, Tensor], grad: Any = None, **options: Any
) -> dict[str, Tensor]:
    found = torch.autograd.grad(output, list(leaves.values()), grad, **options)
    return dict(zip(leaves, found, strict=True))


def make_case(
    op: str,
    shape: Sequence[int],
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    *,
    per_channel: bool = True,
    layout: Layout = contiguous,
    dim: int = 1,
    parameter_dtype: torch.dtype | None = None,
) -> Case:
    """Random operands in which every channel differs, so that a wrong channel index fails."""
    opmath_dtype = get_opmath_dtype(dtype)
    channels = shape[dim]

    def make_per_channel_values(low: float, high: float, count: int = channels) -> Tensor:
        values = torch.empty(count, dtype=opmath_dtype, device=device).uniform_(low, high)
        return values.to(parameter_dtype or opmath_dtype)

    def make_noise() -> Tensor:
        return torch.randn(shape, dtype=opmath_dtype, device=device)

    input = make_noise()
    input *= oracle.broadcast_per_channel(make_per_channel_values(0.5, 2), input, dim)
    input += oracle.broadcast_per_channel(make_per_channel_values(-1, 1), input, dim)
    alpha = make_per_channel_values(-1, 2) if per_channel else make_per_channel_values(0.3, 0.8, 1)
    arguments: dict[str, Any] = {"input": input.to(dtype), "alpha": alpha}
    if op.startswith("instance"):
        arguments["num_groups"] = channels
    elif op.startswith("group"):
        arguments["num_groups"] = next((n for n in range(2, channels) if channels % n == 0), 1)
    elif "norm" in op:
        arguments |= {
            "running_mean": make_per_channel_values(-1, 1),
            "running_var": make_per_channel_values(0.5, 2),
            "training": "eval" not in op,
        }
    if op in ELEMENTWISE_OPS:
        arguments["dim"] = dim
    else:
        arguments["weight"] = make_per_channel_values(-1, 2)
    if op not in ELEMENTWISE_OPS or op == "bias_talu":
        arguments["bias"] = make_per_channel_values(-1, 1)
    if op.startswith("bias") and "norm" in op:
        arguments["input_bias"] = make_per_channel_values(-1, 1)
    if op in ("add_talu", "gated_talu") or op.endswith("residual"):
        arguments[{"add_talu": "other", "gated_talu": "up"}.get(op, "residual")] = make_noise().to(
            dtype
        )

    # A gradient with a mean, and a part that follows the input, keeps BatchNorm's two correction
    # terms large enough to see at any batch size.
    grad = make_noise() + 0.5 + 0.25 * input
    if op.endswith("pool"):
        arguments["pool"], grad = True, max_pool2d(grad, 2)
    return Case(op, grad.to(dtype), arguments).map_full_size(layout)


def make_talu_case(input: Tensor, alpha: Tensor | float, grad: Tensor | None = None) -> Case:
    grad = torch.ones_like(input) if grad is None else grad
    return Case("talu", grad, {"input": input, "alpha": alpha})


def check_elements(x: Tensor, alpha: float) -> None:
    """Output and input gradient, for an alpha given as a tensor."""
    case = make_talu_case(
        x, torch.tensor([alpha], dtype=get_opmath_dtype(x.dtype), device=x.device)
    )
    results, expected = case.run(), oracle.elementwise(case.grad, x, case["alpha"].item())
    for name in ("output", "input"):
        expected[name].check(results[name], name)
