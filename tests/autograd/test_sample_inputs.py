"""PyTorch's own sample inputs, through the ops and through `fuse`, against the built-in ops."""

import inspect

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from talu_cuda import TaLU, functional, fuse, fusion_report

from .formulas import align_channels, compute_talu

pytestmark = pytest.mark.slow  # The import of the samples takes seconds.

VIEW_OPS = """
    view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze permute transpose t T
    mT movedim narrow select diagonal unfold as_strided expand expand_as broadcast_to split chunk
    split_with_sizes tensor_split unbind atleast_3d __getitem__
"""


def get_op_infos(name):
    # The import would forbid later tests to set flags such as `cudnn.benchmark`.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    return [info for info in op_db if info.name == name]


def get_samples(name, device):
    """Each sample, with the operator that it is for."""
    samples = [
        (info, sample)
        for info in get_op_infos(name)
        for sample in info.sample_inputs(device.type, torch.float64, requires_grad=True)
    ]
    assert samples
    return samples


def get_bound_samples(name, device):
    """The samples of a function of `torch.nn.functional`, as all its positional arguments."""
    signature = inspect.signature(getattr(F, name))
    for _, sample in get_samples(f"nn.functional.{name}", device):
        arguments = signature.bind(sample.input, *sample.args, **sample.kwargs)
        arguments.apply_defaults()
        yield arguments.args


def draw_alphas(input):
    """A shared alpha, and one per channel."""
    counts = {1, max(1, input.size(1)) if input.dim() > 1 else 1}
    return [torch.randn(count).to(input).requires_grad_() for count in sorted(counts)]


def compute_results(function, arguments):
    """The outputs, final arguments and gradients of a call on copies of the arguments."""
    copies = [
        each.detach().clone().requires_grad_(each.requires_grad) if torch.is_tensor(each) else each
        for each in arguments
    ]
    outputs = function(*copies)
    outputs = [outputs] if torch.is_tensor(outputs) else list(outputs)
    tensors = [each for each in copies if torch.is_tensor(each)]
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    loss = sum((output + 1).sin().sum() for output in outputs)
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return {"outputs": outputs, "arguments": tensors, "gradients": gradients}


def assert_same_results(function, formula, *arguments):
    try:
        actual, expected = (compute_results(each, arguments) for each in (function, formula))
        torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-9, equal_nan=True)
    except Exception as error:
        error.add_note(f"arguments: {[getattr(each, 'shape', each) for each in arguments]}")
        raise


class Site(nn.Module):
    """A TaLU between other steps. `fuse` sees the functions, since they are called by name."""

    def __init__(self):
        super().__init__()
        self.act = TaLU(trainable=False)


class BatchNormSite(Site):
    def forward(self, x, mean, var, weight, bias, training, momentum, eps):
        return self.act(F.batch_norm(x, mean, var, weight, bias, training, momentum, eps))


class TaluFirstSite(Site):
    def forward(self, x, mean, var, weight, bias, training, momentum, eps):
        return F.batch_norm(self.act(x), mean, var, weight, bias, training, momentum, eps)


class GroupNormSite(Site):
    def forward(self, x, num_groups, weight, bias, eps):
        return self.act(F.group_norm(x, num_groups, weight, bias, eps))


class InstanceNormSite(Site):
    def forward(self, x, mean, var, weight, bias, use_input_stats, momentum, eps):
        return self.act(F.instance_norm(x, mean, var, weight, bias, use_input_stats, momentum, eps))


class PoolingSite(Site):
    def forward(self, x, kernel_size, stride, padding, dilation, ceil_mode):
        return F.max_pool2d(self.act(x), kernel_size, stride, padding, dilation, ceil_mode)


class GatedAddSite(Site):
    def forward(self, x, other):
        return self.act(x + other) + self.act(x) * other


class SiteChecker:
    """Compares a fused site with its original ``forward`` on the formula."""

    def __init__(self, cls):
        self.fused, self.oracle, self.fused_count = fuse(cls()), cls(), 0
        self.oracle.act.forward = lambda x: compute_talu(x, self.oracle.act.alpha)

    def call_fused(self, alpha, *arguments):
        self.fused.act.alpha = alpha
        return self.fused(*arguments)

    def call_oracle(self, alpha, *arguments):
        self.oracle.act.alpha = alpha
        return self.oracle(*arguments)

    def check(self, alpha, *arguments):
        assert_same_results(self.call_fused, self.call_oracle, alpha, *arguments)
        self.fused_count += len(fusion_report(self.fused, *arguments).fused)


def test_prelu_samples(backend, device):
    def call_ops(x, alpha):
        other = x.cos()
        return (
            functional.talu(x, alpha),
            functional.talu(x * 2, alpha, inplace=True),
            functional.add_talu(x, other, alpha),
            functional.gated_talu(x, other, alpha),
            functional.bias_talu(x, alpha.sin(), alpha) if is_per_channel(x, alpha) else x,
        )

    def call_formulas(x, alpha):
        other = x.cos()
        biased = x + align_channels(alpha.sin(), x)
        return (
            compute_talu(x, alpha),
            compute_talu(x * 2, alpha),
            compute_talu(x + other, alpha),
            compute_talu(x, alpha) * other,
            compute_talu(biased, alpha) if is_per_channel(x, alpha) else x,
        )

    def is_per_channel(x, alpha):
        return x.dim() > 1 and alpha.shape == (x.size(1),)

    checker = SiteChecker(GatedAddSite)
    for _, sample in get_samples("nn.functional.prelu", device):
        x, alpha = sample.input, (*sample.args, *sample.kwargs.values())[0]
        assert_same_results(call_ops, call_formulas, x, alpha)
        checker.check(alpha, x, x.cos())
    assert checker.fused_count > 0


@pytest.mark.parametrize(
    ("op", "cls"),
    [(functional.batch_norm_talu, BatchNormSite), (functional.talu_batch_norm, TaluFirstSite)],
    ids=["batch_norm_talu", "talu_batch_norm"],
)
def test_batch_norm_samples(backend, device, op, cls):
    checker = SiteChecker(cls)
    for arguments in get_bound_samples("batch_norm", device):
        for alpha in draw_alphas(arguments[0]):
            checker.check(alpha, *arguments)
            if arguments[0].dim() < 2:  # The built-in op accepts it only if it is empty.
                with pytest.raises(ValueError, match="1D"):
                    op(*arguments, alpha=alpha)
                continue
            assert_same_results(
                lambda alpha, *args: op(*args, alpha=alpha), checker.call_oracle, alpha, *arguments
            )
    assert checker.fused_count > 0


def test_group_norm_samples(backend, device):
    checker = SiteChecker(GroupNormSite)
    for arguments in get_bound_samples("group_norm", device):
        for alpha in draw_alphas(arguments[0]):
            checker.check(alpha, *arguments)
            if arguments[-1] < 0:  # The built-in op does not check eps.
                with pytest.raises(ValueError, match="eps must be non-negative"):
                    functional.group_norm_talu(*arguments, alpha=alpha)
                continue
            assert_same_results(
                lambda alpha, *args: functional.group_norm_talu(*args, alpha=alpha),
                checker.call_oracle,
                alpha,
                *arguments,
            )
    assert checker.fused_count > 0


def test_instance_norm_samples(backend, device):
    checker = SiteChecker(InstanceNormSite)
    for arguments in get_bound_samples("instance_norm", device):
        for alpha in draw_alphas(arguments[0]):
            checker.check(alpha, *arguments)
    assert checker.fused_count > 0


def test_max_pool2d_samples(backend, device):
    checker = SiteChecker(PoolingSite)
    # A prime stride, since the samples are a product of options.
    for _, sample in get_samples("nn.functional.max_pool2d", device)[::13]:
        names = ("kernel_size", "stride", "padding", "dilation", "ceil_mode")
        for alpha in draw_alphas(sample.input):
            # The samples' own windows, and the one that is fused.
            for options in ([sample.kwargs[name] for name in names], (2, 2, 0, 1, False)):
                checker.check(alpha, sample.input, *options)
    assert checker.fused_count > 0


def has_overlap(tensor):
    offsets = torch.arange(tensor.untyped_storage().nbytes() // tensor.element_size())
    return len(offsets.as_strided(tensor.shape, tensor.stride()).unique()) < tensor.numel()


def check_view_sample(info, sample, checker):
    def make_view(base):
        views = info.op(base, *sample.args, **sample.kwargs)
        return views if torch.is_tensor(views) else views[-1]

    def run_in_place(talu_, alpha, x):
        base = x * 1
        output = talu_(make_view(base), alpha)
        return output, base.clone(), make_view(base)

    view = make_view(sample.input * 1)
    for alpha in draw_alphas(view):
        assert_same_results(
            lambda alpha, x: checker.call_fused(alpha, make_view(x), make_view(x.cos())),
            lambda alpha, x: checker.call_oracle(alpha, make_view(x), make_view(x.cos())),
            alpha,
            sample.input,
        )
        if has_overlap(view):
            continue
        try:
            make_view(sample.input * 1).relu_()
        except RuntimeError:  # One of several outputs.
            with pytest.raises(RuntimeError, match="view"):
                functional.talu(view, alpha, inplace=True)
            continue
        assert_same_results(
            lambda *args: run_in_place(lambda x, a: functional.talu(x, a, inplace=True), *args),
            lambda *args: run_in_place(lambda x, a: x.copy_(compute_talu(x, a)), *args),
            alpha,
            sample.input,
        )


@pytest.mark.parametrize("name", VIEW_OPS.split())
def test_view_samples(backend, device, name):
    checker = SiteChecker(GatedAddSite)
    for info, sample in get_samples(name, device):
        if torch.is_tensor(sample.input) and info.variant_test_name != "partial_views":
            check_view_sample(info, sample, checker)
