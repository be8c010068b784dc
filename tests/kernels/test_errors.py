"""A bad call raises an error that names the argument, and writes nothing."""

import contextlib
import warnings

import pytest
import torch
from torch import nn

import talu_cuda
from talu_cuda import forward_backward, talu

from .bounds import assert_identical
from .cases import ELEMENTWISE_OPS, NORM_OPS, make_case, over_ops

pytestmark = pytest.mark.usefixtures("backend")

SHAPE = (4, 3, 5)


@contextlib.contextmanager
def assert_raises_without_mutation(error, message, tensors):
    """Expects `error` with `message` in its message, and every one of `tensors` unchanged."""
    before = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    with pytest.raises(error, match=message):
        yield
    assert_identical(dict(tensors), before)


def assert_call_rejected(case, error, message, **arguments):
    """Makes the call with `arguments` replaced, both with and without autograd."""
    if case.op in NORM_OPS:
        case = case.replace_arguments(num_batches_tracked=torch.tensor(7, device=case.grad.device))
    for leaves in ({}, case.make_leaves()):
        with assert_raises_without_mutation(error, message, case.get_tensors()):
            case.call(**leaves | arguments)


def get_parameter_name(op, name):
    return "gate" if (op, name) == ("gated_talu", "input") else name


def to_other_device(tensor):
    return tensor.to("cpu" if tensor.is_cuda else "meta")


@over_ops()
@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.complex64, torch.float8_e4m3fn])
def test_a_dtype_that_is_not_supported(device, op, dtype):
    case = make_case(op, SHAPE, device)
    for name, tensor in case.get_tensors().items():
        if name in ("other", "up", "residual") and dtype in (torch.int64, torch.bool):
            continue  # These promote, as they do under `+`.
        assert_call_rejected(
            case,
            TypeError,
            f"{get_parameter_name(op, name)} must be a floating",
            **{name: tensor.to(dtype)},
        )


@over_ops()
def test_a_sparse_tensor(device, op):
    case = make_case(op, SHAPE, device)
    for name, tensor in case.get_tensors().items():
        assert_call_rejected(
            case,
            TypeError,
            f"{get_parameter_name(op, name)} must be a dense",
            **{name: tensor.to_sparse()},
        )


@over_ops(["talu", "bias_talu", "add_talu", "gated_talu", "norm_residual", "talu_norm"])
def test_an_operand_that_is_not_a_tensor(device, op):
    case = make_case(op, SHAPE, device)
    for name, tensor in case.get_tensors().items():
        assert_call_rejected(
            case, TypeError, f"{get_parameter_name(op, name)} must be a", **{name: tensor.tolist()}
        )


@pytest.mark.parametrize(
    ("op", "name"), [("bias_talu", "bias"), ("add_talu", "other"), ("gated_talu", "up")]
)
def test_a_missing_operand(device, op, name):
    assert_call_rejected(make_case(op, SHAPE, device), TypeError, name, **{name: None})


@over_ops()
@pytest.mark.parametrize("alpha", [None, "1.0", 1j, True])
def test_an_alpha_that_is_not_a_real_number(device, op, alpha):
    assert_call_rejected(
        make_case(op, SHAPE, device), TypeError, "alpha must be a number", alpha=alpha
    )


@over_ops()
@pytest.mark.parametrize("size", [0, 2, 4, 60])
def test_an_alpha_of_the_wrong_size(device, op, size):
    alpha = torch.ones(size, device=device)
    assert_call_rejected(make_case(op, SHAPE, device), ValueError, r"alpha.*\b3\b", alpha=alpha)


@over_ops()
def test_an_operand_on_another_device(device, op):
    case = make_case(op, SHAPE, device)
    for name, tensor in case.get_tensors().items():
        if name != "input":
            assert_call_rejected(
                case, RuntimeError, f"{name}.*device", **{name: to_other_device(tensor)}
            )
    assert_call_rejected(
        case, RuntimeError, "alpha.*device", alpha=to_other_device(case["alpha"][0])
    )


@over_ops(ELEMENTWISE_OPS)
@pytest.mark.parametrize("dim", [3, -4, 2**40])
def test_a_dim_out_of_range(device, op, dim):
    assert_call_rejected(make_case(op, SHAPE, device), IndexError, "dim", dim=dim)


def test_a_per_channel_alpha_needs_a_channel_dim(device):
    for shape in ((), (3,)):
        with pytest.raises(IndexError, match="dim"):
            talu(torch.ones(shape, device=device), torch.ones(3, device=device))


@pytest.mark.parametrize("size", [0, 1, 2, 5])
def test_a_bias_of_the_wrong_size(device, size):
    bias = torch.ones(size, device=device)
    assert_call_rejected(
        make_case("bias_talu", SHAPE, device), ValueError, r"bias.*\b3\b", bias=bias
    )


@pytest.mark.parametrize(
    ("op", "name"), [("add_talu", "other"), ("gated_talu", "up"), ("norm_residual", "residual")]
)
@pytest.mark.parametrize("shape", [(4, 5, 3), (3,), (60,), (0, 3, 5)])
def test_an_addend_that_does_not_broadcast(device, op, name, shape):
    addend = torch.ones(shape, device=device)
    assert_call_rejected(make_case(op, SHAPE, device), ValueError, name, **{name: addend})


def test_a_grad_output_that_does_not_fit(device):
    x = torch.randn(SHAPE, device=device)
    for error, grad in [
        (ValueError, x[:2]),
        (ValueError, x.flatten()),
        (TypeError, x.double()),
        (TypeError, x.long()),
        (TypeError, None),
        (RuntimeError, to_other_device(x)),
    ]:
        with pytest.raises(error, match="grad_output"):
            forward_backward(x, grad)


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize(
    "overlap",
    [
        lambda x: x.expand(3, 12),
        lambda x: x.unfold(0, 4, 2),
        lambda x: x.as_strided((3, 3), (1, 1)),
    ],
    ids=["expanded", "windows", "strided"],
)
def test_in_place_on_overlapping_memory(device, overlap, needs_gradient):
    x = -torch.rand(12, device=device, requires_grad=needs_gradient)
    with assert_raises_without_mutation(RuntimeError, "input.*overlap", {"x": x}):
        talu(overlap(x), inplace=True)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[1:]], ids=["leaf", "view"])
def test_in_place_on_a_leaf_that_needs_a_gradient(device, view):
    x = torch.full((12,), -2.0, device=device, requires_grad=True)
    with assert_raises_without_mutation(RuntimeError, "input.*leaf", {"x": x}):
        talu(view(x), inplace=True)
    assert x.is_leaf


def test_in_place_on_a_view_that_autograd_cannot_rewrite(device):
    x = -torch.rand(12, device=device, requires_grad=True)
    with assert_raises_without_mutation(RuntimeError, "view", {"x": x}):
        talu(x.chunk(2)[0], inplace=True)


def test_in_place_on_an_inference_tensor_outside_inference_mode(device):
    with torch.inference_mode():
        x = -torch.ones(12, device=device)
    with assert_raises_without_mutation(RuntimeError, "input.*inference tensor", {"x": x}):
        talu(x, inplace=True)


def test_a_bad_alpha_does_not_modify_an_in_place_input(device):
    x = -torch.rand(SHAPE, device=device)
    for error, alpha in [
        (ValueError, torch.ones(2, device=device)),
        (TypeError, torch.ones(3, dtype=torch.int32, device=device)),
        (RuntimeError, to_other_device(torch.ones(3, device=device))),
    ]:
        with assert_raises_without_mutation(error, "alpha", {"x": x}):
            talu(x, alpha, inplace=True)


@pytest.mark.parametrize(
    ("rank", "shape", "message"),
    [
        (1, (4,), "expected 2D or 3D input"),
        (1, (4, 3, 5, 5), "expected 2D or 3D input"),
        (2, (4, 3, 5), "expected 4D input"),
        (3, (4, 3, 5, 5), "expected 5D input"),
        (1, (4, 2), "should contain 2 elements not 3"),
        (2, (4, 1, 5, 5), "should contain 1 elements not 3"),
        (2, (4, 70, 5, 5), "should contain 70 elements not 3"),
        (1, (1, 3), "more than 1 value per channel"),
        (2, (1, 3, 1, 1), "more than 1 value per channel"),
    ],
)
def test_a_block_rejects_what_batch_norm_rejects(device, rank, shape, message):
    with pytest.raises((ValueError, RuntimeError), match=message) as builtin:
        getattr(nn, f"BatchNorm{rank}d")(3)(torch.ones(shape))
    block = getattr(talu_cuda, f"BatchNormTaLU{rank}d")(3, device=device)
    with assert_raises_without_mutation(builtin.type, message, block.state_dict()):
        block(torch.randn(shape, device=device))


def test_a_block_without_running_statistics_needs_a_batch_in_eval_too(device):
    block = talu_cuda.BatchNormTaLU1d(3, track_running_stats=False, device=device).eval()
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        block(torch.ones(1, 3, device=device))


def test_a_bad_residual_does_not_modify_a_blocks_statistics(device):
    block = talu_cuda.BatchNormTaLU1d(3, device=device)
    with assert_raises_without_mutation(ValueError, "residual", block.state_dict()):
        block(torch.randn(SHAPE, device=device), torch.ones(4, 3, 2, device=device))


@over_ops(["norm", "norm_eval", "talu_norm"])
@pytest.mark.parametrize("name", ["running_mean", "running_var", "weight", "bias"])
def test_a_batch_norm_operand_of_the_wrong_size(device, op, name):
    case = make_case(op, SHAPE, device)
    for size in (1, 4):
        message = f"{name} should contain 3 elements not {size}"
        assert_call_rejected(case, RuntimeError, message, **{name: torch.ones(size, device=device)})


@pytest.mark.parametrize("name", ["running_mean", "running_var"])
def test_running_statistics_whose_channels_share_memory(device, name):
    shared = torch.ones(1, device=device).expand(3)
    assert_call_rejected(make_case("norm", SHAPE, device), RuntimeError, name, **{name: shared})
    assert shared.tolist() == [1, 1, 1]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["running_mean", "running_var"])
def test_running_statistics_that_require_grad(device, name, training):
    block = talu_cuda.BatchNormTaLU1d(3, device=device).train(training)
    x = torch.randn(SHAPE, device=device)
    getattr(block.bn, name).requires_grad_()
    message = f"not differentiable with respect to argument '{name}'"
    with pytest.raises(RuntimeError, match=message):
        block.bn(x)
    with assert_raises_without_mutation(RuntimeError, message, block.state_dict()):
        block(x)
    with torch.no_grad():
        assert block(x).shape == block.bn(x).shape


@pytest.mark.parametrize("name", ["running_mean", "running_var", "num_batches_tracked"])
def test_an_inference_buffer_is_updated_only_in_inference_mode(device, name):
    block = talu_cuda.BatchNormTaLU1d(3, device=device)
    x = torch.randn(SHAPE, device=device)
    with torch.inference_mode():
        setattr(block.bn, name, getattr(block.bn, name).clone())
        block(x)
    assert block.bn.num_batches_tracked == 1
    with assert_raises_without_mutation(
        RuntimeError, f"{name} is an inference tensor", block.state_dict()
    ):
        block(x)
    with pytest.raises(RuntimeError, match=r"[Ii]nference tensor"):
        block.bn(x)


def test_a_strided_nested_tensor(device):
    with warnings.catch_warnings(action="ignore"):
        nested = torch.nested.nested_tensor([torch.ones(3, 2), torch.ones(3, 4)], device=device)
    for op, name in (("talu", "input"), ("add_talu", "other"), ("norm_residual", "residual")):
        case = make_case(op, SHAPE, device)
        assert_call_rejected(case, TypeError, f"{name} must be a dense", **{name: nested})


@pytest.mark.parametrize(
    ("op", "error", "message", "arguments"),
    [
        ("norm", ValueError, "eps", {"eps": 0.0}),
        ("norm_eval", ValueError, "eps", {"eps": -1.0}),
        ("talu_norm", ValueError, "eps", {"eps": 0.0}),
        ("norm", TypeError, "eps", {"eps": "1e-5"}),
        ("norm", TypeError, "momentum", {"momentum": "0.1"}),
        ("norm", ValueError, "running_var", {"running_var": None}),
        ("norm", ValueError, "running_mean", {"running_mean": None}),
        ("norm_eval", RuntimeError, "running_mean", {"running_mean": None, "running_var": None}),
        (
            "norm",
            ValueError,
            "num_batches_tracked",
            {"momentum": None, "num_batches_tracked": None},
        ),
    ],
)
def test_batch_norm_settings_that_are_invalid(device, op, error, message, arguments):
    assert_call_rejected(make_case(op, SHAPE, device), error, message, **arguments)
