"""What the kernels save for backward, and what they allocate."""

import gc
import json
import weakref

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import talu_cuda

from .cases import (
    FULL_SIZE_ARGUMENTS,
    OPS,
    POOLED_OPS,
    channels_last,
    compute_gradients,
    make_case,
    over_dtypes,
    over_layouts,
    over_ops,
)

pytestmark = pytest.mark.usefixtures("native")

OUT_OF_PLACE_OPS = [op for op in OPS if op != "talu_inplace"] + [
    "group_norm_talu",
    "instance_norm_residual",
]


def make_large_case(op, device, *args, **options):
    """Large enough that partial sums are small beside one operand."""
    batch = 512 if device.type == "cuda" else 16
    return make_case(op, (batch, 16, 32, 32), device, *args, **options)


@pytest.fixture
def count_allocations(device, tmp_path):
    """`count_allocations(function, like)`: a call's allocations, in units of `like`'s size."""

    def count_bytes(function):
        if device.type == "cuda":
            before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
            function()
            return torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before
        with profile(
            activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True
        ) as profiler:
            function()
        trace = tmp_path / "trace.json"
        profiler.export_chrome_trace(str(trace))
        events = json.loads(trace.read_text())["traceEvents"]
        return sum(max(e["args"]["Bytes"], 0) for e in events if e.get("name") == "[memory]")

    return lambda function, like: round(count_bytes(function) / like.nbytes)


def get_saved_addresses(function, like):
    """The addresses of the tensors as large as `like` that a call saves for backward."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        function()
    return sorted(tensor.data_ptr() for tensor in saved if tensor.numel() >= like.numel())


@over_ops(OUT_OF_PLACE_OPS)
@over_layouts
def test_the_inputs_themselves_are_all_that_is_saved(device, op, layout):
    case = make_case(op, (4, 3, 5, 5), device, torch.bfloat16, layout=layout)
    inputs = [t.data_ptr() for name, t in case.get_tensors().items() if name in FULL_SIZE_ARGUMENTS]
    assert get_saved_addresses(lambda: case.call(**case.make_leaves()), case.grad) == sorted(inputs)


def test_in_place_saves_one_copy(device):
    x = torch.randn(50, device=device, requires_grad=True).clone()
    (address,) = get_saved_addresses(lambda: talu_cuda.talu(x, inplace=True), x)
    assert address != x.data_ptr()


@over_ops(OUT_OF_PLACE_OPS)
@over_dtypes([torch.bfloat16, torch.float32])
@over_layouts
def test_a_step_allocates_only_its_results(device, count_allocations, op, dtype, layout):
    case = make_large_case(op, device, dtype, layout=layout)
    # The output and the input's gradient. `other` shares that one; a residual or `up` has its own.
    assert count_allocations(case.run, case.grad) == (
        3 if {"residual", "up"} & case.arguments.keys() else 2
    )


@over_ops(["talu", "norm"])
def test_a_gradient_in_another_layout_is_copied_once(device, count_allocations, op):
    case = make_large_case(op, device)
    for grad in (channels_last(case.grad), case.grad.new_ones(()).expand_as(case.grad)):
        assert count_allocations(case.replace_arguments(grad=grad).run, case.grad) <= 3


@over_ops(["talu", "norm"])
def test_an_input_that_is_not_dense_is_copied_once(device, count_allocations, op):
    case = make_large_case(op, device)
    case = case.replace_arguments(input=case["input"].repeat_interleave(2, -1)[..., ::2])
    assert count_allocations(case.run, case.grad) <= 3


@pytest.mark.parametrize(("op", "name"), [("add_talu", "other"), ("norm_residual", "residual")])
def test_an_addend_in_another_layout_is_copied_once(device, count_allocations, op, name):
    case = make_large_case(op, device)
    mixed = case.replace_arguments(**{name: channels_last(case[name])})
    assert count_allocations(mixed.run, case.grad) <= count_allocations(case.run, case.grad) + 1


@over_ops(POOLED_OPS)
@over_layouts
def test_pooling_neither_writes_nor_saves_a_full_size_output(device, count_allocations, op, layout):
    case = make_large_case(op, device, layout=layout)
    # In units of the output: itself, and the input's gradient.
    assert count_allocations(case.run, case.grad) == 1 + 4
    saved = get_saved_addresses(lambda: case.call(**case.make_leaves()), case.grad)
    assert saved == [case["input"].data_ptr()]


@pytest.mark.parametrize("dim", [1, -1])
def test_the_halves_of_a_packed_projection_are_not_copied(device, count_allocations, dim):
    case = make_large_case("gated_talu", device)
    gate, up = torch.cat([case["input"], case["up"]], dim).chunk(2, dim)
    case = case.replace_arguments(input=gate, up=up)
    assert count_allocations(case.run, case.grad) == 3
    saved = get_saved_addresses(lambda: case.call(**case.make_leaves()), gate)
    assert saved == [gate.data_ptr(), up.data_ptr()]


@over_ops(["bias_norm_residual", "affine_residual"])
def test_recomputation_shares_the_copies_that_the_op_saves(device, count_allocations, op):
    case = make_large_case(op, device)
    case = case.replace_arguments(
        input=case["input"].repeat_interleave(2, -1)[..., ::2],
        residual=channels_last(case["residual"]),
    )
    leaves, recompute_fns = case.make_leaves(), []
    case.call(**leaves, on_output=lambda _, recompute_fn: recompute_fns.append(recompute_fn))
    assert count_allocations(recompute_fns[0], case.grad) == 1
    assert count_allocations(lambda: case.call(**leaves, on_output=lambda *_: None), case.grad) == 3


@over_layouts
def test_in_place_allocates_only_for_backward(device, count_allocations, layout):
    case = make_large_case("talu", device, layout=layout)
    x, alpha = case["input"], case["alpha"]
    assert count_allocations(lambda: talu_cuda.talu(x, alpha, inplace=True), x) == 0
    alpha.requires_grad_()
    assert count_allocations(lambda: talu_cuda.talu(x, alpha, inplace=True), x) == 1


@over_layouts
def test_forward_backward_allocates_only_its_results(device, count_allocations, layout):
    case = make_large_case("talu", device, layout=layout)
    x, alpha = case["input"], case["alpha"]
    assert count_allocations(lambda: talu_cuda.forward_backward(x, case.grad, alpha), x) == 2


@over_ops()
@pytest.mark.parametrize("backward", [False, True], ids=["dropped", "used"])
def test_a_graph_frees_its_input_without_the_garbage_collector(device, op, backward):
    case = make_case(op, (4, 3, 5), device)
    leaves = case.make_leaves()
    hidden = leaves["input"] * 1
    gc.disable()
    try:
        output = case.call(**leaves | {"input": hidden})
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in (hidden, output)]
        del hidden
        if backward:
            compute_gradients(output, leaves, case.grad)
            assert storages[0]() is None
        del output
        assert [storage() for storage in storages] == [None, None]
    finally:
        gc.enable()
