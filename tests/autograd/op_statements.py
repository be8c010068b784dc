"""One statement of a random program for each public op and module, and for the fused patterns."""

import torch
from torch import nn
from torch.nn import functional as F

import talu_cuda
from talu_cuda import TaLU, functional, fuse

from .formulas import (
    align_channels,
    apply_affine,
    compute_batch_norm,
    compute_group_norm,
    compute_talu,
)

EPS = 0.05  # A channel may have only two values, whose variance can be tiny.


def draw_alpha(program, input, dim=1):
    shape = program.random.choice([None, (), (1,), (input.size(dim),), (input.size(dim),)])
    return program.random.uniform(-1, 2) if shape is None else program.draw_leaf(*shape)


def draw_dim(program, input):
    return program.random.randrange(-input.dim(), input.dim())


def draw_affine_parameters(program, input):
    return [program.draw_leaf(input.size(1)) if program.draw_bool(0.7) else None for _ in range(2)]


def draw_batch_norm_arguments(program, input):
    training = program.draw_bool(0.6)
    has_statistics = not training or program.draw_bool()
    statistics = [program.draw_buffer(input.size(1)) if has_statistics else None for _ in range(2)]
    return *statistics, *draw_affine_parameters(program, input), training, 0.3, EPS


def draw_module_state(program, module):
    """Give ``module`` a random mode, and parameters and buffers that the program compares."""
    module.to(program.device, torch.float64).train(program.draw_bool(0.6))
    for parameter in module.parameters():
        parameter.detach().copy_(program.draw_tensor(*parameter.shape))
        program.leaves.append(parameter.requires_grad_(program.draw_bool(0.8)))
    for buffer in module.buffers():
        if buffer.is_floating_point():
            program.buffers.append(buffer.copy_(program.draw_tensor(*buffer.shape).abs() + 0.5))
    return module


def draw_alpha_count(program, input, dim=1):
    return program.random.choice([1, input.size(dim)])


def add_result(program, variable, op, formula):
    variable.storage.is_saved = True
    program.add_variable(formula() if program.uses_formulas else op())


def overwrite_with_talu(program, variable, op, alpha, dim):
    if not program.acquire_for_write(variable):
        variable = program.add_variable(variable.tensor.clone())
    x = variable.tensor
    assert (x.copy_(compute_talu(x, alpha, dim)) if program.uses_formulas else op(x)) is x


def add_optional(input, residual):
    return input if residual is None else input + residual


def compute_norm(norm, input):
    """The formula of a built-in normalization module."""
    if isinstance(norm, nn.GroupNorm):
        return compute_group_norm(input, norm.num_groups, norm.weight, norm.bias, norm.eps)
    if "Instance" in type(norm).__name__:
        return compute_group_norm(input, input.size(1), norm.weight, norm.bias, norm.eps)
    state = norm.running_mean, norm.running_var, norm.weight, norm.bias
    return compute_batch_norm(input, *state, norm.training, norm.momentum, norm.eps)


def call_talu(program, variable):
    x = variable.tensor
    dim = draw_dim(program, x)
    alpha = draw_alpha(program, x, dim)
    add_result(
        program,
        variable,
        lambda: functional.talu(x, alpha, dim=dim),
        lambda: compute_talu(x, alpha, dim),
    )


def call_talu_in_place(program, variable):
    dim = draw_dim(program, variable.tensor)
    alpha = draw_alpha(program, variable.tensor, dim)
    overwrite_with_talu(
        program, variable, lambda x: functional.talu(x, alpha, True, dim), alpha, dim
    )


def call_talu_module(program, variable):
    x = variable.tensor
    dim = draw_dim(program, x)
    options = {"trainable": program.draw_bool(0.8), "inplace": program.draw_bool(), "dim": dim}
    act = draw_module_state(program, TaLU(draw_alpha_count(program, x, dim), **options))
    if act.inplace:
        overwrite_with_talu(program, variable, act, act.alpha, dim)
    else:
        add_result(program, variable, lambda: act(x), lambda: compute_talu(x, act.alpha, dim))


def call_forward_backward(program, variable):
    x = variable.tensor
    dim, grad_output = draw_dim(program, x), program.draw_operand(variable).expand_as(x)
    alpha = program.draw_leaf(draw_alpha_count(program, x, dim))
    if program.uses_formulas:
        leaves = [each.detach().requires_grad_() for each in (x, alpha)]
        output = compute_talu(*leaves, dim)
        results = output.detach(), *torch.autograd.grad(output, leaves, grad_output.detach())
    else:
        results = functional.forward_backward(x, grad_output, alpha, dim)
    program.buffers += results[1:]
    program.add_variable(results[0])


def call_bias_talu(program, variable):
    x = variable.tensor
    dim = draw_dim(program, x)
    bias, alpha = program.draw_leaf(x.size(dim)), draw_alpha(program, x, dim)
    add_result(
        program,
        variable,
        lambda: functional.bias_talu(x, bias, alpha, dim),
        lambda: compute_talu(x + align_channels(bias, x, dim), alpha, dim),
    )


def call_add_talu(program, variable):
    x = variable.tensor
    dim = draw_dim(program, x)
    other, alpha = program.draw_operand(variable), draw_alpha(program, x, dim)
    add_result(
        program,
        variable,
        lambda: functional.add_talu(x, other, alpha, dim),
        lambda: compute_talu(x + other, alpha, dim),
    )


def call_gated_talu(program, variable):
    gate, up = variable.tensor, program.draw_operand(variable)
    if program.draw_bool(0.3):  # The halves of a packed projection.
        gate, up = torch.cat([gate, up.expand_as(gate)], -1).chunk(2, -1)
    dim = draw_dim(program, gate)
    alpha = draw_alpha(program, gate, dim)
    add_result(
        program,
        variable,
        lambda: functional.gated_talu(gate, up, alpha, dim),
        lambda: compute_talu(gate, alpha, dim) * up.clone(),
    )


def call_batch_norm_talu(program, variable):
    x = variable.tensor
    arguments, alpha = draw_batch_norm_arguments(program, x), draw_alpha(program, x)
    residual = program.draw_operand(variable) if program.draw_bool() else None
    add_result(
        program,
        variable,
        lambda: functional.batch_norm_talu(x, *arguments, alpha=alpha, residual=residual),
        lambda: compute_talu(add_optional(compute_batch_norm(x, *arguments), residual), alpha),
    )


def call_talu_batch_norm(program, variable):
    x = variable.tensor
    arguments, alpha = draw_batch_norm_arguments(program, x), draw_alpha(program, x)
    add_result(
        program,
        variable,
        lambda: functional.talu_batch_norm(x, *arguments, alpha=alpha),
        lambda: compute_batch_norm(compute_talu(x, alpha), *arguments),
    )


def get_rank_suffix(input):
    return f"{max(1, input.dim() - 2)}d"


def call_batch_norm_talu_module(program, variable):
    x = variable.tensor
    cls = getattr(talu_cuda, f"BatchNormTaLU{get_rank_suffix(x)}")
    options = {"affine": program.draw_bool(0.8), "num_parameters": draw_alpha_count(program, x)}
    block = draw_module_state(program, cls(x.size(1), EPS, **options))
    residual = program.draw_operand(variable) if program.draw_bool() else None
    add_result(
        program,
        variable,
        lambda: block(x, residual),
        lambda: compute_talu(add_optional(compute_norm(block.bn, x), residual), block.act.alpha),
    )


def draw_group_count(program, input):
    """A divisor of the channel count that leaves each group at least two values."""
    channel_count = input.size(1)
    counts = range(1, channel_count + (input.dim() > 2))
    return program.random.choice([count for count in counts if channel_count % count == 0])


def call_group_norm_talu(program, variable):
    x = variable.tensor
    arguments = draw_group_count(program, x), *draw_affine_parameters(program, x), EPS
    alpha = draw_alpha(program, x)
    add_result(
        program,
        variable,
        lambda: functional.group_norm_talu(x, *arguments, alpha=alpha),
        lambda: compute_talu(compute_group_norm(x, *arguments), alpha),
    )


class ScaleShift(nn.Module):
    def __init__(self, channel_count):
        super().__init__()
        self.weight, self.bias = (nn.Parameter(torch.ones(channel_count)) for _ in range(2))

    def forward(self, x):
        shape = (-1, *[1] * (x.dim() - 2))
        return x * self.weight.view(shape) + self.bias.view(shape)


class FusableChain(nn.Module):
    """Any pattern of `fuse`, and then a product that can recompute the pattern's output."""

    def __init__(self, first, second, has_pooling):
        super().__init__()
        self.first, self.second, self.has_pooling = first, second, has_pooling
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x, residual, up):
        x = self.first(x)
        if residual is not None:
            x = x + residual
        x = self.second(x)
        if up is not None:
            x = x * up
        if self.has_pooling:
            x = F.max_pool2d(x, 2)
        return x * self.gain

    def compute_formula(self, x, residual, up):
        x = compute_layer(self.second, add_optional(compute_layer(self.first, x), residual))
        x = x if up is None else x * up.clone()
        return (F.max_pool2d(x, 2) if self.has_pooling else x).clone() * self.gain.clone()


def compute_layer(layer, input):
    if isinstance(layer, TaLU):
        return compute_talu(input, layer.alpha)
    if isinstance(layer, ScaleShift):
        return apply_affine(input.clone(), layer.weight, layer.bias)
    if hasattr(layer, "kernel_size"):  # A 1x1 convolution, whose bias is fused on CUDA.
        weight = layer.weight.flatten(1).clone()
        return apply_affine(
            (input.clone().movedim(1, -1) @ weight.T).movedim(-1, 1), None, layer.bias
        )
    return input if isinstance(layer, nn.Identity) else compute_norm(layer, input)


def draw_layer(program, input):
    channel_count, suffix = input.size(1), get_rank_suffix(input)
    affine = program.draw_bool(0.8)
    layers = [
        nn.Identity(),
        ScaleShift(channel_count),
        nn.GroupNorm(draw_group_count(program, input), channel_count, EPS, affine),
        *[getattr(nn, f"BatchNorm{suffix}")(channel_count, EPS, affine=affine)] * 2,
    ]
    if input.dim() > 2:
        layers.append(getattr(nn, f"InstanceNorm{suffix}")(channel_count, EPS, affine=affine))
        layers.append(getattr(nn, f"Conv{suffix}")(channel_count, channel_count, 1))
    return program.random.choice(layers)


def call_fused_module(program, variable):
    x = variable.tensor
    layer, is_talu_first = draw_layer(program, x), program.draw_bool(0.25)
    inplace = program.draw_bool() and not (is_talu_first or isinstance(layer, nn.Identity))
    act = TaLU(draw_alpha_count(program, x), inplace=inplace)
    has_pooling = x.dim() == 4 and min(x.shape[2:]) >= 4 and program.draw_bool(0.7)
    chain = FusableChain(*((act, layer) if is_talu_first else (layer, act)), has_pooling)
    fuse(draw_module_state(program, chain), recompute=program.draw_bool())
    operands = [
        program.draw_operand(variable) if program.draw_bool(0.3) else None for _ in range(2)
    ]
    add_result(
        program, variable, lambda: chain(x, *operands), lambda: chain.compute_formula(x, *operands)
    )


# By the public name that each statement calls.
OP_STATEMENTS = {
    "talu": call_talu,
    "talu in place": call_talu_in_place,
    "TaLU": call_talu_module,
    "forward_backward": call_forward_backward,
    "bias_talu": call_bias_talu,
    "add_talu": call_add_talu,
    "gated_talu": call_gated_talu,
    "batch_norm_talu": call_batch_norm_talu,
    "talu_batch_norm": call_talu_batch_norm,
    "BatchNormTaLU": call_batch_norm_talu_module,
    "fuse": call_fused_module,
    "group_norm_talu": call_group_norm_talu,
}
