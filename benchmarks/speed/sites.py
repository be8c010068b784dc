"""Counts of normalization -> TaLU sites, from the autograd graph of a forward pass that ran."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor

import talu_cuda

from .model_trial import ModelTrial

_NORM_NODES = ("BatchNormBackward", "GroupNormBackward")  # InstanceNorm runs as a BatchNorm.


def count_sites(trial: ModelTrial) -> dict[str, int]:
    """A site is fusable if a TaLU is a normalization's only user, directly or through one add."""
    model, activations = trial.build_model("unfused"), []
    for module in model.modules():
        if isinstance(module, talu_cuda.TaLU):
            module.inplace = False  # On a view, autograd would wrap its node in CopySlices.
            module.register_forward_hook(lambda _, args, output: activations.append(output.grad_fn))
    user_counts = _count_users(trial.run_forward(model))

    def find_producers(node: Any, through_add: bool) -> Iterator[str]:
        for producer, _ in node.next_functions:
            if user_counts[producer] == 1:
                yield (name := producer.name())
                is_add = through_add and name.startswith("AddBackward")
                if is_add or name.startswith("ViewBackward"):
                    yield from find_producers(producer, through_add and not is_add)

    fusable_count = sum(
        any(norm in name for name in find_producers(node, True) for norm in _NORM_NODES)
        for node in activations
        if node in user_counts
    )
    model = trial.build_model("talu")
    node_count = sum("NormTaluBackward" in n.name() for n in _count_users(trial.run_forward(model)))
    # TaLU -> BatchNorm has that node too. Only the report has each fused site's order.
    sites = talu_cuda.fusion_report(model, *trial.inputs).fused
    site_count = sum(bool(re.search("Norm.*TaLU", site.pattern)) for site in sites)
    return {"fused": min(node_count, site_count, fusable_count), "fusable": fusable_count}


def _count_users(output: Tensor) -> Counter[Any]:
    """For each node of `output`'s graph, the number of nodes that read its result."""
    user_counts: Counter[Any] = Counter()
    nodes = [output.grad_fn]
    while nodes:
        if node := nodes.pop():
            user_counts[node] += 1
            if user_counts[node] == 1:
                nodes += [producer for producer, _ in node.next_functions]
    return user_counts
