"""``recompute=True`` frees the fused ops' outputs, and keeps autograd's results and checks."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from talu_cuda import TaLU, fuse
from talu_cuda._fusion import patterns
from talu_cuda._fusion.chains import ChainBuilder

from .support import (
    assert_same_step,
    make_fused_and_unfused,
    make_images,
    make_network,
    make_parent,
)
from .test_patterns import Chain

pytestmark = pytest.mark.usefixtures("native")


@pytest.fixture
def output_storages(monkeypatch):
    """Weak references to the storage of each chain's output."""
    references, run_pattern = [], ChainBuilder.run_pattern

    def run_and_record(*args):
        output = run_pattern(*args)
        references.append(weakref.ref(output.untyped_storage()))
        return output

    monkeypatch.setattr(ChainBuilder, "run_pattern", run_and_record)
    return references


@pytest.mark.parametrize("pattern", [*patterns.PATTERNS, "TaLU"])
def test_output_is_freed_and_gradients_are_identical(
    pattern, device, bias_folding, output_storages
):
    model, x, gradients = Chain(pattern).to(device), make_images(device, torch.float32), []
    for recompute in (False, True):
        loss = fuse(model, recompute=recompute)(x).sin().sum()
        assert (output_storages[-1]() is None) == recompute
        gradients.append(torch.autograd.grad(loss, [model.conv.weight, model.head.weight]))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_view_that_a_linear_layer_saves_is_recomputed(output_storages):
    model = nn.Sequential(nn.BatchNorm2d(3), TaLU(), nn.Linear(5, 2))
    fused, unfused = make_fused_and_unfused(model, recompute=True)
    x = make_images()
    losses = [each(x).sin().sum() for each in (fused, unfused)]
    assert output_storages[-1]() is None
    sum(losses).backward()
    torch.testing.assert_close(fused[2].weight.grad, unfused[2].weight.grad)


def test_copy_keeps_recomputing(output_storages):
    model = copy.deepcopy(fuse(Chain("BatchNorm -> TaLU"), recompute=True))
    output = model(make_images(dtype=torch.float32))
    assert output.requires_grad
    assert output_storages[-1]() is None


def test_double_backward_and_retained_graph():
    x, results = make_images().requires_grad_(), []
    for model in make_fused_and_unfused(make_network(), recompute=True):
        (gradient,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        penalty, parameters = gradient.square().sum(), list(model.parameters())
        results.append(
            [torch.autograd.grad(penalty, parameters, retain_graph=True) for _ in range(2)]
        )
    torch.testing.assert_close(*results, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("name", ["input", "weight"])
def test_version_check_still_raises(name):
    model = fuse(nn.Sequential(nn.BatchNorm2d(3), TaLU(), nn.Conv2d(3, 3, 1)), recompute=True)
    x = make_images(dtype=torch.float32)
    loss = model(x).sum()
    with torch.no_grad():
        (x if name == "input" else model[2].weight).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(loss, model[2].weight)


def clamp_data(x):
    x.data.clamp_(-0.1, 0.1)
    return x


class Clamping:
    """Overwrites ``tensor`` from a property and from a special method."""

    tensor = None

    @property
    def scale(self):
        return clamp_data(self.tensor).numel()

    def __bool__(self):
        return self.scale > 0


@pytest.mark.parametrize("writer", ["function", "hook", "property", "special method"])
def test_output_that_unknown_code_overwrote_through_data_is_saved(writer):
    def forward(self, x):
        state = Clamping()
        state.tensor = out = self.act(self.bn(x))
        if writer == "function":
            out = clamp_data(out)
        elif writer == "hook":
            out = self.identity(out)
        elif (state.scale if writer == "property" else state) and x.dim() == 0:
            return x
        return self.conv(out)

    model = make_parent(forward)
    model.identity.register_forward_pre_hook(lambda module, args: clamp_data(args[0]))
    assert_same_step(*make_fused_and_unfused(model, recompute=True), make_images())


@pytest.mark.parametrize("method", ["item", "data", "data of a view", "data assignment"])
def test_output_that_was_overwritten_is_saved(method):
    def forward(self, x):
        out = self.act(self.bn(x))
        if method == "item":
            out[0] = 1
        elif method == "data":
            out.data.clamp_(-0.1, 0.1)
        elif method == "data of a view":
            out[0].data.zero_()
        else:
            out.data = out.sign()
        return self.conv(out)

    x, gradients = make_images(), []
    for model in make_fused_and_unfused(make_parent(forward), recompute=True):
        gradients.append(torch.autograd.grad(model(x).sin().sum(), model.conv.weight))
    torch.testing.assert_close(*gradients)


def test_hooks_of_the_user_see_every_saved_tensor():
    def count_saved_tensors(model):
        saved = []
        with saved_tensors_hooks(lambda tensor: saved.append(tensor.shape), lambda _: None):
            model(make_images())
        return len(saved)

    counts = [
        count_saved_tensors(fuse(make_network().double(), recompute=recompute))
        for recompute in (False, True)
    ]
    assert counts[0] == counts[1]


def test_checkpoint_and_torch_func_give_the_same_gradients():
    x, results = make_images().requires_grad_(), []
    for model in make_fused_and_unfused(make_network().eval(), recompute=True):
        loss = checkpoint(model, x, use_reentrant=False).sum()
        gradient = torch.func.grad(lambda x, model=model: model(x).sum())(x)
        results.append((torch.autograd.grad(loss, x), gradient))
    torch.testing.assert_close(*results)


def test_product_with_a_gate_saves_a_handle(output_storages):
    def forward(self, x):
        return x[..., :1, :1] * self.act(self.bn(x))

    fused, unfused = make_fused_and_unfused(make_parent(forward), recompute=True)
    x = make_images().requires_grad_()
    losses = [model(x).sin().sum() for model in (fused, unfused)]
    assert output_storages[-1]() is None
    torch.testing.assert_close(*(torch.autograd.grad(loss, x) for loss in losses))


def test_loop_over_the_children_does_not_end_recomputation(output_storages):
    class Stage(nn.Sequential):
        def forward(self, x):
            for layer in self.children():
                x = layer(x)
            return x

    model = fuse(Stage(nn.BatchNorm2d(3), TaLU(), nn.Conv2d(3, 3, 1)), recompute=True)
    output = model(make_images(dtype=torch.float32))
    assert output.requires_grad
    assert [reference() for reference in output_storages] == [None]


def measure_saved_bytes(model, x):
    """The bytes of the activations that are alive between forward and backward."""
    storages = []

    class Tracker(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            for tensor in tree_leaves(result):
                if isinstance(tensor, torch.Tensor) and not function.is_view:
                    storages.append(weakref.ref(tensor.untyped_storage()))
            return result

    with Tracker():
        loss = model(x).sum()
    alive = {id(storage): storage for each in storages if (storage := each()) is not None}
    assert loss.requires_grad
    return sum(storage.nbytes() for storage in alive.values())


def apply_dropout_function(self, x):
    out = F.dropout(self.act(self.bn(x)), p=0.3, training=self.training)
    return self.conv(out)


@pytest.mark.parametrize(
    "dropout", [nn.Dropout(0.3), nn.Dropout(0.3, inplace=True), nn.Dropout2d(0.3), None], ids=str
)
def test_output_of_a_dropout_is_recomputed(dropout, device):
    model = nn.Sequential(nn.BatchNorm2d(3), TaLU(), dropout, nn.Conv2d(3, 3, 1))
    model = make_parent(apply_dropout_function) if dropout is None else model
    fused, unfused = make_fused_and_unfused(model, device, recompute=True)
    x = make_images(device, batch=64)
    assert_same_step(fused, unfused, x)
    assert measure_saved_bytes(fused, x) < 0.2 * x.nbytes  # The mask takes an eighth.


def test_transformer_layer_recomputes_its_feed_forward_activation():
    layer = nn.TransformerEncoderLayer(4, 2, 256, activation=TaLU(), batch_first=True)
    model = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
    fused, unfused = make_fused_and_unfused(model, recompute=True)
    x = torch.randn(2, 3, 4, dtype=torch.float64)
    assert_same_step(fused, unfused, x)
    # Of the input, the scaled mask and the output, the first and an eighth of the second remain.
    hidden_bytes = 2 * 3 * 256 * 8
    assert measure_saved_bytes(unfused, x) - measure_saved_bytes(fused, x) > 1.8 * hidden_bytes


def test_recomputed_dropout_keeps_a_permuted_layout(monkeypatch):
    """CUDA's dropout saves a mask, and its backward op returns a contiguous tensor."""

    class ContiguousDropoutBackward(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            output = function(*args, **(kwargs or {}))
            is_backward = function is torch.ops.aten.native_dropout_backward.default
            return output.contiguous() if is_backward else output

    def forward(self, x):
        return self.other(self.dropout(self.act((self.conv(x) * 2).transpose(2, 3))))

    monkeypatch.setattr(F, "dropout", lambda x, p, *_: torch.native_dropout(x, p, True)[0])
    models = make_fused_and_unfused(make_parent(forward, dropout=nn.Dropout()), recompute=True)
    x = make_images()
    for model in models:
        torch.manual_seed(0)
        loss = model(x).square().sum()
        with ContiguousDropoutBackward():
            loss.backward()
    torch.testing.assert_close(*(model.other.weight.grad for model in models))
