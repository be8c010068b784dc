"""What each op must return, from closed forms in float64. Shares no code with the package.

Results are keyed by "output", by the name of the argument that a gradient belongs to, and by the
name of each running statistic.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .bounds import (
    GRADIENT_FLOOR,
    OUTPUT_ULPS,
    Expected,
    get_gradient_tolerance,
    get_opmath_dtype,
    get_sum_tolerance,
    ulp,
)


def one_liner(x: Tensor, alpha: Tensor | float) -> Tensor:
    return torch.where(x > 0, x, alpha * x.tanh())


def sech_squared(x: Tensor) -> Tensor:
    return x.cosh().reciprocal().square()


def broadcast_per_channel(parameter: Tensor | float, input: Tensor, dim: int = 1) -> Tensor:
    """`parameter` in float64, shaped to broadcast along `dim` of `input`."""
    values = torch.as_tensor(parameter, dtype=torch.float64, device=input.device).detach()
    shape = [1] * input.dim()
    if values.numel() != 1:
        shape[dim] = values.numel()
    return values.reshape(shape)


def _sum_parameter_gradient(
    parameter: Tensor, terms: Tensor, input: Tensor, dim: int, term_error: Tensor | float = 0.0
) -> Expected:
    shape = broadcast_per_channel(parameter, input, dim).shape
    error = get_sum_tolerance(input.dtype) * terms.abs() + term_error
    return Expected.stored_in(
        parameter, terms.sum_to_size(shape), error.sum_to_size(shape), input.dtype
    )


def elementwise(
    grad: Tensor,
    input: Tensor,
    alpha: Tensor | float = 1.0,
    dim: int = 1,
    bias: Tensor | None = None,
    other: Tensor | None = None,
) -> dict[str, Expected]:
    """`talu`, or `bias_talu` or `add_talu` when given their operand."""
    dtype = input.dtype
    z, g, a = input.detach().double(), grad.double(), broadcast_per_channel(alpha, input, dim)
    ulps = OUTPUT_ULPS[dtype]
    if bias is not None or other is not None:
        z = z + (
            other.detach().double() if bias is None else broadcast_per_channel(bias, input, dim)
        )
        ulps += dtype == get_opmath_dtype(dtype)  # The sum is rounded before the activation.

    output = one_liner(z, a)
    grad_z = torch.where(z > 0, g, g * (a * sech_squared(z)))
    tolerance = get_gradient_tolerance(grad_z, dtype)
    if floor := GRADIENT_FLOOR.get(dtype):
        at_floor = (g * a).abs() * sech_squared(z.new_tensor(floor))
        tolerance = torch.where(z < floor, tolerance.maximum(at_floor), tolerance)

    results = {
        "output": Expected(output, ulps * ulp(output, dtype), dtype),
        "input": Expected(grad_z, tolerance, dtype),
    }
    if isinstance(alpha, Tensor):
        terms = torch.where(z > 0, 0.0, g * z.tanh())
        results["alpha"] = _sum_parameter_gradient(alpha, terms, input, dim)
    if bias is not None:
        results["bias"] = _sum_parameter_gradient(bias, grad_z, input, dim)
    if other is not None:
        results["other"] = results["input"]
    return results


def gated(
    grad: Tensor, input: Tensor, up: Tensor, alpha: Tensor | float = 1.0, dim: int = 1
) -> dict[str, Expected]:
    """`gated_talu`. The output carries the activation's error, and is rounded once."""
    results = elementwise(grad.double() * up.detach().double(), input, alpha, dim)
    activation, factor, dtype = results["output"], up.detach().double(), input.dtype
    output, grad_up = activation.value * factor, activation.value * grad.double()
    tolerance = activation.tolerance * factor.abs() + ulp(output, dtype) / 2
    return results | {
        "output": Expected(output, tolerance, dtype),
        "up": Expected(grad_up, get_gradient_tolerance(grad_up, dtype), dtype),
    }


@dataclass(frozen=True)
class Moments:
    """Each channel's mean and biased variance, shaped to broadcast over the input.

    The errors are those that follow from the error of the input's elements.
    """

    count: int
    mean: Tensor
    variance: Tensor
    mean_error: Tensor
    variance_error: Tensor


def _compute_mean(values: Tensor, num_groups: int | None) -> Tensor:
    """Over each channel or, with `num_groups`, over each group of each sample."""
    if num_groups is None:
        return values.mean([0, *range(2, values.dim())], keepdim=True)
    means = values.unflatten(1, (num_groups, -1)).flatten(2).mean(2)
    means = means.repeat_interleave(values.shape[1] // num_groups, 1)
    return means.view(*means.shape, *[1] * (values.dim() - 2))


def compute_moments(
    input: Tensor, error: Tensor | None = None, num_groups: int | None = None
) -> Moments:
    x, average = input.detach().double(), partial(_compute_mean, num_groups=num_groups)
    mean = average(x)
    mean = mean + average(x - mean)
    mean_error = variance_error = torch.zeros_like(mean)
    if error is not None:
        mean_error = average(error)
        variance_error = average(error * (2 * (x - mean).abs() + error))
    variance = average((x - mean).square())
    return Moments(x.numel() // x.shape[1], mean, variance, mean_error, variance_error)


def update_running_statistics(
    batch: Moments, running_mean: Tensor, running_var: Tensor, momentum: float, dtype: torch.dtype
) -> dict[str, Expected]:
    """The running statistics after one step on an input of `dtype`."""
    correction = batch.count / (batch.count - 1)
    relative = get_sum_tolerance(dtype)
    mean_error = relative * batch.variance.sqrt() + batch.mean_error
    # The input may be centered on a mean that was rounded to the arithmetic's precision.
    mean_rounding = ulp(batch.mean, get_opmath_dtype(dtype))
    variance_error = mean_rounding.square() + batch.variance_error * correction
    updates = {
        "running_mean": (running_mean, batch.mean, mean_error),
        "running_var": (running_var, batch.variance * correction, variance_error),
    }
    results = {}
    for name, (running, statistic, error) in updates.items():
        old, new = (1 - momentum) * running.double(), momentum * statistic.flatten()
        tolerance = relative * (old.abs() + new.abs()) + momentum * error.flatten()
        results[name] = Expected.stored_in(running, old + new, tolerance, dtype)
    return results


class _BatchNorm:
    """BatchNorm of a float64 `x` whose elements may be off by `x_error`, with error bounds.

    The output can cancel, so its error is bounded by the size of its addends. Like the built-in
    BatchNorm, the op may round the mean, unless `exact_centering` is set. `repeats` copies of the
    batch have the same statistics, but a larger count. `num_groups` makes it GroupNorm.
    """

    def __init__(
        self,
        input: Tensor,
        x: Tensor,
        x_error: Tensor | None,
        running_mean: Tensor | None = None,
        running_var: Tensor | None = None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-5,
        exact_centering: bool = False,
        repeats: int = 1,
        num_groups: int | None = None,
    ) -> None:
        self.num_groups = num_groups
        self.input, self.weight, self.bias, self.training = input, weight, bias, training
        dtype, relative = input.dtype, get_sum_tolerance(input.dtype)
        self.results: dict[str, Expected] = {}
        if training:
            batch = compute_moments(x, x_error, num_groups)
            if running_mean is not None and running_var is not None:
                repeated = replace(batch, count=batch.count * repeats)
                self.results = update_running_statistics(
                    repeated, running_mean, running_var, momentum, dtype
                )
        else:
            assert running_mean is not None and running_var is not None
            exact = x.new_zeros(())
            batch = Moments(
                0,
                broadcast_per_channel(running_mean, x),
                broadcast_per_channel(running_var, x),
                exact,
                exact,
            )

        inverse_std = (batch.variance + eps).rsqrt()
        self.scale_error = batch.variance_error * inverse_std.square() / 2  # Relative.
        self.normal = (x - batch.mean) * inverse_std
        self.normal_error = relative * (self.normal.abs() + 1)
        if not exact_centering:
            self.normal_error += 2 * ulp(batch.mean, get_opmath_dtype(dtype)) * inverse_std
        if x_error is not None:
            self.normal_error += (x_error + batch.mean_error) * inverse_std
            self.normal_error += self.normal.abs() * self.scale_error
        w, b = (
            broadcast_per_channel(1.0 if weight is None else weight, x),
            broadcast_per_channel(0.0 if bias is None else bias, x),
        )
        self.weight_values, self.inverse_std = w, inverse_std
        self.output = self.normal * w + b
        self.output_error = self.normal_error * w.abs() + relative * b.abs()

    def backward(self, grad: Tensor, error: Tensor, rounding: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient of `x` and its error. `rounding` affects it, but not the parameters'."""
        normal, normal_error = self.normal, self.normal_error
        product_error = error * normal.abs() + grad.abs() * normal_error
        if self.bias is not None:
            self.results["bias"] = _sum_parameter_gradient(self.bias, grad, self.input, 1, error)
        if self.weight is not None:
            self.results["weight"] = _sum_parameter_gradient(
                self.weight, grad * normal, self.input, 1, product_error
            )
        weight, average = self.weight_values, partial(_compute_mean, num_groups=self.num_groups)
        grad, error = grad * weight, (error + rounding) * weight.abs()
        if self.training:
            projection = average(grad * normal)
            projection_error = average((product_error + rounding * normal.abs()) * weight.abs())
            grad = grad - average(grad) - normal * projection
            error = error + average(error) + grad.abs() * self.scale_error
            error += normal.abs() * projection_error + normal_error * projection.abs()
        return grad * self.inverse_std, error * self.inverse_std


def _add_input_bias(input: Tensor, input_bias: Tensor | None) -> Tensor:
    x = input.detach().double()
    return x if input_bias is None else x + broadcast_per_channel(input_bias, x)


def batch_norm(
    grad: Tensor,
    input: Tensor,
    alpha: Tensor | float = 1.0,
    residual: Tensor | None = None,
    input_bias: Tensor | None = None,
    **options: Any,
) -> dict[str, Expected]:
    """BatchNorm, the residual and TaLU. `options` are those of `_BatchNorm`."""
    dtype, g, a = input.dtype, grad.double(), broadcast_per_channel(alpha, input)
    norm = _BatchNorm(input, _add_input_bias(input, input_bias), None, **options)
    r = broadcast_per_channel(0.0, input) if residual is None else residual.detach().double()
    z, z_error = norm.output + r, norm.output_error + get_sum_tolerance(dtype) * r.abs()
    output = one_liner(z, a)
    tolerance = z_error * a.abs().clamp(min=1) + OUTPUT_ULPS[dtype] * ulp(output, dtype)
    results = {"output": Expected(output, tolerance, dtype)}

    # The slope jumps from alpha to 1 at zero, so within z_error of zero either branch is right.
    grad_z = torch.where(z > 0, g, g * a * sech_squared(z))
    tanh_error = z_error * (z < z_error) * g.abs()
    grad_z_error = tanh_error * a.abs() + (z.abs() < z_error) * (g * (1 - a)).abs()
    if isinstance(alpha, Tensor):
        terms = torch.where(z > 0, 0.0, g * z.tanh())
        results["alpha"] = _sum_parameter_gradient(alpha, terms, input, 1, tanh_error)

    # The separate ops round this gradient to the input's dtype, and so may the fused op.
    rounding = get_gradient_tolerance(grad_z, dtype)
    if residual is not None:
        results["residual"] = Expected(grad_z, grad_z_error + rounding, dtype)
    grad_input, error = norm.backward(grad_z, grad_z_error, rounding)
    results["input"] = Expected(grad_input, error + ulp(grad_input, dtype), dtype)
    if input_bias is not None:
        results["input_bias"] = _sum_parameter_gradient(input_bias, grad_input, input, 1, error)
    return results | norm.results


def affine(grad: Tensor, input: Tensor, **arguments: Any) -> dict[str, Expected]:
    """``talu(input * weight + bias + residual)``."""
    zero = input.new_zeros(())
    statistics = {"running_mean": zero, "running_var": zero + 1, "training": False, "eps": 0.0}
    return batch_norm(grad, input, **statistics, **arguments)


def talu_batch_norm(
    grad: Tensor,
    input: Tensor,
    alpha: Tensor | float = 1.0,
    input_bias: Tensor | None = None,
    **options: Any,
) -> dict[str, Expected]:
    """TaLU and BatchNorm. The activation may have the error that `talu` is allowed."""
    dtype, opmath_dtype = input.dtype, get_opmath_dtype(input.dtype)
    z, g, a = _add_input_bias(input, input_bias), grad.double(), broadcast_per_channel(alpha, input)
    activation = one_liner(z, a)
    activation_error = (z <= 0) * OUTPUT_ULPS[dtype] * ulp(activation, dtype)
    if input_bias is not None:
        activation_error += 2 * ulp(activation, opmath_dtype)  # The sum is rounded.
    norm = _BatchNorm(input, activation, activation_error, **options)
    tolerance = norm.output_error + ulp(norm.output, dtype)
    results = {"output": Expected(norm.output, tolerance, dtype)}

    grad_activation, error = norm.backward(
        g, torch.zeros_like(g), get_sum_tolerance(dtype) * g.abs()
    )
    if isinstance(alpha, Tensor):
        tanh = torch.where(z > 0, 0.0, z.tanh())
        terms = grad_activation * tanh
        results["alpha"] = _sum_parameter_gradient(alpha, terms, input, 1, error * tanh.abs())
    slope = torch.where(z > 0, 1.0, a * sech_squared(z))
    grad_input, error = grad_activation * slope, error * slope.abs()
    results["input"] = Expected(
        grad_input, error + get_gradient_tolerance(grad_input, dtype), dtype
    )
    if input_bias is not None:
        results["input_bias"] = _sum_parameter_gradient(input_bias, grad_input, input, 1, error)
    return results | norm.results
