"""Shapes, strides and alignment change nothing but the layout of the result."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from .bounds import DTYPES, assert_identical, check_all
from .cases import (
    ELEMENTWISE_OPS,
    FULL_SIZE_ARGUMENTS,
    NORM_OPS,
    OPS,
    POOLED_OPS,
    channels_last,
    contiguous,
    copy_to_offset,
    make_case,
    make_talu_case,
    over_alphas,
    over_dtypes,
    over_layouts,
    over_ops,
    to_memory_order,
)

pytestmark = pytest.mark.usefixtures("backend")


def reversed_dims(tensor):
    return to_memory_order(tensor, range(tensor.dim())[::-1])


def channels_first(tensor):
    return to_memory_order(tensor, [1, 0, *range(2, tensor.dim())])


def misaligned(tensor):
    return copy_to_offset(tensor, 1)


def make_strided(tensor):
    return torch.stack([tensor, torch.full_like(tensor, torch.nan)], -1)[..., 0]


def some_channels(tensor):
    return channels_last(torch.cat([tensor, tensor * torch.nan], 1))[:, : tensor.shape[1]]


def expanded(tensor):
    return tensor[:1].expand_as(tensor)


def make_broadcast(tensor):
    return tensor.flatten()[0].expand_as(tensor)


DENSE = (contiguous, channels_last, reversed_dims, channels_first, misaligned)
LAYOUTS = (*DENSE, make_strided, some_channels, expanded)


def get_significant_strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def assert_same_layout_as_relu(output, input):
    assert get_significant_strides(output) == get_significant_strides(torch.relu(input))


@over_ops(["talu", "bias_talu", "add_talu", "gated_talu", "norm_residual", "talu_norm"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_pair_of_input_and_gradient_layouts(device, op, layout):
    case = make_case(op, (3, 5, 4, 6), device)
    case = case.replace_arguments(input=layout(case["input"]))
    for grad_layout in (*LAYOUTS, make_broadcast):
        results = case.replace_arguments(grad=grad_layout(case.grad)).check()
        assert_same_layout_as_relu(results["output"], case["input"])


@pytest.mark.parametrize(
    ("op", "name"), [("add_talu", "other"), ("gated_talu", "up"), ("norm_residual", "residual")]
)
@over_layouts
def test_an_addend_in_another_layout(device, op, name, layout):
    case = make_case(op, (3, 5, 4, 6), device, layout=layout)
    for addend_layout in (*LAYOUTS, make_broadcast):
        results = case.replace_arguments(**{name: addend_layout(case[name])}).check()
        assert_same_layout_as_relu(results["output"], case["input"])


@over_dtypes()
def test_every_short_length_at_every_offset(device, dtype, backend):
    # The fallback has no vector loop with a remainder, so a few lengths suffice.
    lengths = range(1, 68) if backend == "native" else (1, 9, 67)
    offsets = range(16 // dtype.itemsize + 1)
    x, grad = torch.randn(2, 80, device=device).to(dtype)
    alpha = torch.tensor([0.7], device=device)
    for length in lengths:
        case = make_talu_case(x[:length], alpha, grad[:length])
        expected = case.compute_expected()
        runs = [
            case.map_full_size(lambda tensor, offset=offset: copy_to_offset(tensor, offset)).run()
            for offset in offsets
        ]
        for name, bound in expected.items():
            for extreme in torch.stack([run[name] for run in runs]).aminmax(dim=0):
                bound.check(extreme, f"{name} at length {length}")


@over_ops(["bias_talu", "add_talu", "norm_residual"])
@over_dtypes([torch.bfloat16, torch.float32])
@over_layouts
def test_one_misaligned_operand_among_aligned_ones(device, op, dtype, layout):
    case = make_case(op, (3, 16, 8, 8), device, dtype, layout=layout)
    expected = case.compute_expected()
    check_all(case.replace_arguments(grad=misaligned(case.grad)).run(), expected)
    for name, tensor in case.get_tensors().items():
        check_all(case.replace_arguments(**{name: misaligned(tensor)}).run(), expected)


@over_ops(["bias_talu", "norm_residual"])
@over_dtypes([torch.float16, torch.float32])
def test_planes_and_channel_counts_around_the_vector_widths(device, op, dtype):
    for size in (2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129):
        make_case(op, (3, 3, size), device, dtype).check()
        make_case(op, (11, size), device, dtype).check()


@over_ops(ELEMENTWISE_OPS)
@pytest.mark.parametrize("dim", [0, 1, 2, 3, -1, -4])
def test_channels_along_any_dim_in_any_memory_order(device, op, dim):
    case = make_case(op, (2, 3, 4, 5), device, dim=dim)
    expected = case.compute_expected()
    for order in list(itertools.permutations(range(4)))[::5]:
        permuted = case.map_full_size(lambda tensor, order=order: to_memory_order(tensor, order))
        results = permuted.run()
        check_all(results, expected)
        assert results["output"].stride() == permuted["input"].stride()


@over_dtypes()
@pytest.mark.parametrize("alpha_dim", [None, 0, 1, 2])
@pytest.mark.parametrize("packed_dim", [0, 1, 2])
def test_the_halves_of_a_packed_projection(device, dtype, packed_dim, alpha_dim):
    for shape, layout in itertools.product([(2, 3, 32), (3, 19, 5)], [contiguous, channels_last]):
        options = {"per_channel": alpha_dim is not None, "dim": alpha_dim or 0}
        case = make_case("gated_talu", shape, device, dtype, **options)
        # A third part of NaN reveals a read outside the two operands.
        parts = [case["up"], case["input"], torch.full_like(case.grad, torch.nan)]
        up, gate, _ = layout(torch.cat(parts, packed_dim)).chunk(3, packed_dim)
        assert_same_layout_as_relu(
            case.replace_arguments(input=gate, up=up).check()["output"], gate
        )


@pytest.mark.parametrize("layout", [*LAYOUTS, lambda tensor: some_channels(tensor)[..., 1:]])
def test_a_gate_and_an_up_with_equal_strides(device, layout):
    make_case("gated_talu", (3, 5, 4, 6), device, layout=layout).check()


@over_ops(POOLED_OPS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_pooling_gives_the_layout_of_max_pool2d(device, op, layout):
    case = make_case(op, (3, 5, 4, 6), device)
    case = case.replace_arguments(input=layout(case["input"]))
    for grad_layout in (contiguous, channels_last, make_broadcast):
        output = case.replace_arguments(grad=grad_layout(case.grad)).check()["output"]
        assert output.stride() == torch.max_pool2d(case["input"], 2).stride()


@over_ops()
def test_strided_parameters(device, op):
    case = make_case(op, (4, 5, 3), device)
    parameters = {n: t for n, t in case.get_tensors().items() if n not in FULL_SIZE_ARGUMENTS}
    case.replace_arguments(
        **{name: make_strided(tensor) for name, tensor in parameters.items()}
    ).check()
    case.replace_arguments(alpha=make_broadcast(case["alpha"])).check()


@over_ops()
def test_lazily_negated_operands(device, op):
    def make_negative_view(tensor):
        return torch.complex(tensor, -tensor).conj().imag

    case = make_case(op, (4, 5, 3), device)
    assert make_negative_view(case.grad).is_neg()
    case.map_full_size(make_negative_view).replace_arguments(
        alpha=make_negative_view(case["alpha"])
    ).check()


@pytest.mark.parametrize("shape", [(), (1,), (7,), (1, 1, 1), (2, 1, 3, 1, 2, 2, 1, 2)])
def test_a_shared_alpha_takes_any_rank(device, shape):
    x = -torch.rand(shape, device=device)
    make_talu_case(x, torch.tensor([0.7], device=device)).check()


@over_ops([*ELEMENTWISE_OPS, "norm_eval_residual", "talu_norm_eval"])
@over_alphas
@pytest.mark.parametrize("shape", [(0, 3), (2, 3, 0), (0, 3, 4, 4)])
def test_empty_tensors(device, op, per_channel, shape):
    results = make_case(op, shape, device, per_channel=per_channel).check()
    assert not results["alpha"].any()


@over_ops(ELEMENTWISE_OPS)
def test_no_channels(device, op):
    make_case(op, (2, 0, 3), device, per_channel=False).check()


@over_ops()
@pytest.mark.parametrize("layout", [contiguous, channels_last, make_strided])
def test_operands_and_the_incoming_gradient_are_never_written(device, op, layout):
    case = make_case(op, (3, 5, 4, 6), device, layout=layout)
    operands = case.get_tensors() | {"grad": case.grad}
    before = {name: tensor.clone() for name, tensor in operands.items()}
    case.run()
    assert_identical(operands, before)


@settings(max_examples=100)
@given(data=st.data())
def test_random_cases(device, data):
    torch.manual_seed(0)
    op = data.draw(st.sampled_from(OPS))
    sizes = st.sampled_from([1, 2, 3, 5, 8])
    shape = [data.draw(st.integers(2, 9)), data.draw(st.integers(1, 40))]
    shape += data.draw(st.lists(sizes, max_size=3))
    dim = 1 if op in NORM_OPS else data.draw(st.integers(-len(shape), len(shape) - 1))
    dtype, per_channel = data.draw(st.sampled_from(DTYPES)), data.draw(st.booleans())

    def draw_layout(tensor):
        order = data.draw(st.permutations(range(tensor.dim())))
        gaps = data.draw(st.sampled_from([None, None, None, *range(tensor.dim())]))
        padded = tensor if gaps is None else tensor.repeat_interleave(2, gaps)
        placed = copy_to_offset(to_memory_order(padded, order), data.draw(st.integers(0, 8)))
        return placed if gaps is None else placed.unflatten(gaps, (-1, 2)).select(gaps + 1, 0)

    case = make_case(op, shape, device, dtype, per_channel=per_channel, layout=draw_layout, dim=dim)
    assert_same_layout_as_relu(case.check()["output"], case["input"])
