"""Operands that alias each other, sparse tensors and containers behave as in the unfused model."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from talu_cuda import fuse

from .support import (
    NORM,
    assert_same_step,
    make_fused_and_unfused,
    make_images,
    make_parent,
)


def updates_slices_twice(self, x):
    first = F.batch_norm(self.conv(x), self.mean[:3], self.var[:3], None, None, True, 0.5)
    second = F.batch_norm(self.other(x), self.mean[:3], self.var[:3], None, None, True, 0.5)
    return self.act(first + second)


def updates_overlapping_slices(self, x):
    first = F.batch_norm(self.conv(x), self.mean[:3], self.var[:3], None, None, True, 0.5)
    second = F.batch_norm(self.other(x), self.mean[2:5], self.var[2:5], None, None, True, 0.5)
    return self.act(second) + self.act(first)


def shares_only_the_variance(self, x):
    first = F.batch_norm(self.conv(x), self.bn.running_mean, self.var[:3], None, None, True, 0.5)
    second = F.batch_norm(self.other(x), self.mean[:3], self.var[:3], None, None, True, 0.5)
    return self.act(second) + self.act(first)


def reads_the_whole_buffer(self, x):
    out = F.batch_norm(self.conv(x), self.mean[:3], self.var[:3], None, None, True, 0.5)
    total = self.mean.sum()
    return self.act(out) * total


def evaluates_before_an_update(self, x):
    mean, var = self.mean[:3], self.var[:3]
    first = F.batch_norm(x.detach(), self.mean[:3], self.var[:3])
    second = F.batch_norm(self.other(x), mean, var, None, None, True, 0.5)
    return self.act(second), first


def takes_statistics_as_a_weight(self, x):
    weight = self.var[:3]
    first = F.batch_norm(self.conv(x), self.mean[:3], self.var[:3], None, None, True, 0.5)
    second = F.batch_norm(x.detach(), None, None, weight, None, True)
    return second * 2, self.act(first)


@pytest.mark.parametrize(
    "forward",
    [
        updates_slices_twice,
        updates_overlapping_slices,
        shares_only_the_variance,
        reads_the_whole_buffer,
        evaluates_before_an_update,
        takes_statistics_as_a_weight,
    ],
)
@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_shared_statistics_are_accessed_in_call_order(forward, is_compiled):
    model = make_parent(forward, mean=nn.Buffer(torch.zeros(8)), var=nn.Buffer(torch.ones(8)))
    fused, unfused = make_fused_and_unfused(model)
    if is_compiled:
        fused = torch.compile(fused, backend="eager", fullgraph=True)
    assert_same_step(fused, unfused, make_images())


def test_norms_with_their_own_statistics_may_both_be_pending(fused_call_counts):
    def forward(self, x):
        first, second = self.conv(x), self.other(x)
        first = self.bn(first)
        second = self.bn2(second)
        second = self.act(second)
        return self.act(first), second

    assert_same_step(*make_fused_and_unfused(make_parent(forward)), make_images())
    assert fused_call_counts == {NORM: 4}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_sparse_input(layout, fused_call_counts):
    def forward(self, x):
        out = self.norm(self.linear(x * 2))
        return self.act(out) + x.to_dense()

    model = make_parent(forward, linear=nn.Linear(4, 4), norm=nn.BatchNorm1d(4))
    x = torch.randn(5, 4, dtype=torch.float64).relu().to_sparse(layout=layout)
    results = []
    for each in make_fused_and_unfused(model, recompute=True):
        output = each(x)
        results.append((output, torch.autograd.grad(output.sin().sum(), each.linear.weight)))
    torch.testing.assert_close(*results)
    assert fused_call_counts == {NORM: 1}


def make_cyclic_dict():
    table = {7: 1}
    table["self"] = table
    return table


def make_cyclic_list():
    items = [1] * 8
    items[0] = items
    return items


@pytest.mark.parametrize(
    "table",
    [make_cyclic_dict(), make_cyclic_list(), dict.fromkeys(range(100), 1) | {"key": object()}],
    ids=["cyclic dict", "cyclic list", "large dict"],
)
def test_items_of_a_container_are_not_visited(table, fused_call_counts):
    def forward(self, x):
        out = self.bn(x)
        index = self.table[7]
        out = self.act(out)
        size = len(self.table)
        return out[:, index] * size

    fused, unfused = make_fused_and_unfused(make_parent(forward, table=table))
    assert_same_step(fused, unfused, make_images())
    assert fused_call_counts == {NORM: 2}


def test_item_whose_special_method_reads_statistics_sees_the_update():
    class Probe:
        def __eq__(self, bn):
            return bn.num_batches_tracked.item() > 0

    def forward(self, x):
        probes, bn = [Probe()], self.bn
        out = bn(x)
        return self.act(out) if [bn] == probes else x

    x = make_images(dtype=torch.float32)
    assert fuse(make_parent(forward))(x) is not x
