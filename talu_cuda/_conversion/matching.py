"""``init="match"``: the alpha with which TaLU is closest to the activation that it replaces."""

import ast
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .call_sites import CallSite, ParsedFunction

_INPUT = "_talu_input"
_GRID_START, _GRID_SIZE = -8.0, 1025  # The normal density at -8 is 1e-14 of its peak.


@torch.no_grad()
def fit_alpha(activation: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the least-squares alpha on standard normal input, for each channel of ``activation``.

    Positive input does not depend on alpha, so the sums run over a grid of ``x <= 0``.
    """
    parameters: list[Tensor] = []
    if isinstance(activation, nn.Module):
        parameters = list(activation.parameters())
        module = copy.copy(activation)
        module.training = False  # nn.RReLU is random in training.
        activation = type(module).forward.__get__(module)  # Without hooks.
    channel_count = max((each.numel() for each in parameters), default=1)
    with torch.device("cpu"):  # `from_pretrained` makes `meta` the default.
        grid = torch.linspace(_GRID_START, 0, _GRID_SIZE, dtype=torch.float32)
        input = grid.to(parameters[0] if parameters else grid)[:, None].repeat(1, channel_count)
        output = activation(input.clone())
    if output.shape != input.shape or not output.isfinite().all():
        raise ValueError("its output is not one finite value per element")
    x, y = input.cpu().double(), output.cpu().double()
    weighted_tanh = (-x * x / 2).exp() * x.tanh()
    return (weighted_tanh * y).sum(0) / (weighted_tanh * x.tanh()).sum(0)


def evaluate_call(site: CallSite, parsed: ParsedFunction, module: nn.Module, input: Tensor) -> Any:
    """Run the call at ``site`` on ``input``, with the other arguments that its source gives."""
    substitutes: dict[int, Any] = {id(site.input): ast.Name(_INPUT, ast.Load())}
    for name in site.arguments.keys() & {"inplace", "training"}:
        substitutes[id(site.arguments[name])] = ast.Constant(False)
    call = copy.deepcopy(site.node, substitutes)
    variables: dict[str, Any] = {_INPUT: input, str(parsed.self_name): module}
    for node in ast.walk(call):
        if isinstance(node, ast.Name) and node.id not in variables:
            variables[node.id] = parsed.resolve(node)
            is_static = variables[node.id] is not None
        else:  # Any other call may have side effects.
            is_static = not isinstance(node, ast.Call) or node in (call, call.func)
        if not is_static:
            raise ValueError(f"{ast.unparse(node)} is known only at run time")
    expression = ast.fix_missing_locations(ast.Expression(call))
    return eval(compile(expression, parsed.function.__code__.co_filename, "eval"), variables)
