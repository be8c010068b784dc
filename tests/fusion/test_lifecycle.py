"""A fused model behaves as before when it is changed, copied or stored."""

import copy
import gc
import inspect
import io
import pickle
import pkgutil
import time
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrize, prune

from talu_cuda import TaLU, convert, fuse, fusion_report

from .support import (
    NORM,
    NORM_ADD,
    Residual,
    assert_same_step,
    get_patterns,
    make_fused_and_unfused,
    make_images,
    make_network,
)

ALL_SITES = {NORM: 3, NORM_ADD: 2}


def runs_every_site_fused(model, fused_call_counts):
    fused_call_counts.clear()
    with torch.no_grad():
        copy_of_state = copy.deepcopy(model.state_dict())
        model(make_images())
        model.load_state_dict(copy_of_state)
    return fused_call_counts == ALL_SITES


def test_structure_is_untouched():
    model = make_network()
    modules, tensors, text = list(model.modules()), model.state_dict(keep_vars=True), repr(model)
    assert fuse(model) is model
    assert list(model.modules()) == modules
    assert repr(model) == text
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(tensors)
    assert all(after[key] is tensors[key] for key in tensors)
    assert type(model[3]) is Residual
    assert inspect.signature(model[3].forward) == inspect.signature(Residual().forward)


def test_earlier_optimizer_keeps_working(device):
    model = make_network().to(device, torch.float64)
    unfused = copy.deepcopy(model)
    optimizers = [
        torch.optim.SGD(each.parameters(), 1e-3, momentum=0.9) for each in (model, unfused)
    ]
    fuse(model)
    for _ in range(2):
        assert_same_step(model, unfused, make_images(device))
        for optimizer in optimizers:
            optimizer.step()


def test_fusing_twice_changes_nothing(fused_call_counts):
    model = fuse(make_network().double())
    state, report = dict(vars(model)), fusion_report(model)
    fuse(model)
    assert vars(model) == state
    assert fusion_report(model) == report
    assert runs_every_site_fused(model, fused_call_counts)


def test_model_without_talu_warns_and_is_not_touched():
    with pytest.warns(UserWarning, match=r"model \(Sequential\) has no TaLU") as records:
        assert "forward" not in vars(fuse(nn.Sequential(nn.BatchNorm2d(3), nn.ReLU())))
    assert records[0].filename == __file__


@pytest.mark.parametrize("layer", [nn.GroupNorm(1, 3), nn.InstanceNorm2d(3), nn.Dropout()])
def test_parent_of_a_pattern_step_is_rewritten(layer):
    model = fuse(nn.Sequential(TaLU(), nn.Sequential(layer), nn.Sequential(nn.Tanh())))
    assert ["forward" in vars(child) for child in model[1:]] == [True, False]


def test_modes_are_followed(fused_call_counts):
    fused, unfused = make_fused_and_unfused(make_network())
    for change in (nn.Module.eval, nn.Module.train, lambda model: model[3].bn2.eval()):
        change(fused), change(unfused)
        assert_same_step(fused, unfused, make_images())
        assert runs_every_site_fused(fused, fused_call_counts)


HOOKS = {
    "register_forward_pre_hook": lambda module, args: (args[0] * 0.5,),
    "register_forward_hook": lambda module, args, output: output.sin(),
    "register_full_backward_pre_hook": lambda module, grads: (grads[0] * 3,),
}


@pytest.mark.parametrize("kind", HOOKS)
@pytest.mark.parametrize("name", ["1", "2", "3", "3.conv2", "3.bn2", "3.act", "3.shortcut.1"])
@pytest.mark.parametrize("hook_first", [False, True])
def test_hooks_run_and_fusion_resumes_without_them(name, kind, hook_first, fused_call_counts):
    if "backward" in kind and name in ("3.bn2", "3.act"):
        name = "3.conv1"  # torch refuses a backward hook on what is then changed in place.
    fused = make_network().double()
    unfused = copy.deepcopy(fused)
    if not hook_first:
        fuse(fused)
    handles = [getattr(model.get_submodule(name), kind)(HOOKS[kind]) for model in (fused, unfused)]
    if hook_first:
        fuse(fused)
    assert_same_step(fused, unfused, make_images())
    handles[0].remove()
    assert runs_every_site_fused(fused, fused_call_counts)


def test_global_hook_sees_every_module_in_order():
    seen, x = [], make_images()
    fused, unfused = make_fused_and_unfused(make_network())
    with register_module_forward_hook(lambda module, *_: seen.append(type(module).__name__)):
        fused(x), unfused(x)
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


def test_report_names_a_hook():
    model = fuse(make_network())
    model[1].register_forward_hook(lambda *_: None)
    assert "BatchNorm2d before it has hooks" in fusion_report(model)[0].reason


def replace_forward(model):
    model[3].bn1.forward = torch.sin


CHANGES = {
    "norm": lambda model: setattr(model[3], "bn2", nn.GroupNorm(1, 3, dtype=torch.float64)),
    "folded norm": lambda model: setattr(model[4], "bn2", nn.Identity()),
    "activation": lambda model: setattr(model[3], "act", nn.SiLU()),
    "function": lambda model: (delattr(model[3], "act"), setattr(model[3], "act", torch.tanh)),
    "no shortcut": lambda model: setattr(model[3], "shortcut", None),
    "new shortcut": lambda model: setattr(model[4], "shortcut", nn.Tanh()),
    "insert": lambda model: model.insert(2, nn.Tanh()),
    "append": lambda model: model.append(nn.Flatten()),
    "delete": lambda model: model.__delitem__(1),
    "forward": replace_forward,
    "settings": lambda model: vars(model[1]).update(eps=0.5, momentum=None),
    "type": lambda model: model.type(torch.float64),
    "prune": lambda model: prune.l1_unstructured(model[1], "weight", 1),
    "parametrize": lambda model: parametrize.register_parametrization(
        model[2], "alpha", nn.Sigmoid()
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_later_change_takes_effect(change):
    fused, unfused = make_fused_and_unfused(make_network())
    for model in (fused, unfused):
        model(torch.ones_like(make_images()))
        CHANGES[change](model)
    assert_same_step(fused, unfused, make_images())


@pytest.mark.parametrize("cls", [nn.BatchNorm2d, TaLU])
def test_patched_class_is_called(cls, monkeypatch, fused_call_counts):
    fused, unfused = make_fused_and_unfused(make_network())
    builtin = cls.forward
    with monkeypatch.context() as patch:
        patch.setattr(cls, "forward", lambda self, x: builtin(self, x).sin() * 2)
        assert_same_step(fused, unfused, make_images())
        assert "patched" in fusion_report(fused)[0].reason
    assert runs_every_site_fused(fused, fused_call_counts)


def test_later_conversion_is_fused_too(fused_call_counts):
    model = fuse(nn.Sequential(nn.BatchNorm2d(3), TaLU(), nn.BatchNorm2d(3), nn.ReLU()))
    convert(model)(make_images(dtype=torch.float32))
    assert (fused_call_counts, get_patterns(model)) == ({NORM: 2}, [NORM, NORM])


def test_sync_batch_norm_conversion_keeps_every_site(fused_call_counts):
    fused, unfused = make_fused_and_unfused(make_network())
    fused = nn.SyncBatchNorm.convert_sync_batchnorm(fused)
    assert_same_step(fused, unfused, make_images())
    assert runs_every_site_fused(fused, fused_call_counts)


def test_slice_of_a_sequential():
    fused, unfused = make_fused_and_unfused(make_network())
    assert_same_step(fused[:2], unfused[:2], make_images())
    assert_same_step(fused[1:], unfused[1:], make_images())


def save_and_load(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def load_weights_only(model):
    torch.save(model, file := io.BytesIO())
    names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(file.getvalue()))
    with torch.serialization.safe_globals([pkgutil.resolve_name(name) for name in names]):
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("clone", [copy.deepcopy, save_and_load, load_weights_only])
def test_copy_is_fused_and_independent(clone, fused_call_counts):
    fused, unfused = make_fused_and_unfused(make_network())
    copied = clone(fused)
    for parameter in fused.parameters():
        nn.init.zeros_(parameter)
    assert_same_step(copied, unfused, make_images())
    assert runs_every_site_fused(copied, fused_call_counts)


def test_copy_that_starts_from_a_child_with_a_link_to_its_parent(fused_call_counts):
    fused, unfused = make_fused_and_unfused(make_network())
    fused[1].owner = [fused]
    copied = pickle.loads(pickle.dumps(fused[1])).owner[0]
    assert_same_step(copied, unfused, make_images())
    assert runs_every_site_fused(copied, fused_call_counts)


def test_pickle_holds_no_generated_code():
    assert b"_fusion" not in pickle.dumps(fuse(make_network()))


def test_data_parallel_replica_uses_its_own_tensors(monkeypatch, fused_call_counts):
    # replicate() needs a GPU only to broadcast, so each "device" here gets scaled tensors.
    replicate = inspect.getmodule(nn.parallel.replicate)
    monkeypatch.setattr(replicate, "_get_device_index", lambda device, optional: device)
    monkeypatch.setattr(
        replicate,
        "_broadcast_coalesced_reshape",
        lambda tensors, devices, detach: [[tensor * 2 for tensor in tensors] for _ in devices],
    )
    x = make_images()
    fused, unfused = (
        nn.parallel.replicate(model, [0, 1])[1] for model in make_fused_and_unfused(make_network())
    )
    torch.testing.assert_close(fused(x), unfused(x))
    assert fused_call_counts == ALL_SITES


def test_garbage_collector_frees_the_model_and_its_local_class():
    def run_model():
        offset = torch.ones(())

        class Model(Residual):
            def forward(self, x):
                return super().forward(x) + offset

        model = fuse(Model())
        model(make_images(dtype=torch.float32))
        return weakref.ref(offset), weakref.ref(model.bn1.weight)

    references = run_model()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_intermediate_results_are_freed_as_they_are_used():
    outputs, alive = [], []
    model = fuse(nn.Sequential(nn.Tanh(), nn.BatchNorm2d(3), TaLU(), nn.Tanh()))
    model[0].register_forward_hook(lambda module, args, out: outputs.append(weakref.ref(out)))
    model[3].register_forward_hook(lambda *_: alive.append(outputs[0]() is not None))
    with torch.no_grad():
        model(make_images(dtype=torch.float32))
    assert alive == [False]


def test_copy_keeps_a_forward_that_was_replaced_after_fuse():
    def compute_doubled_output(self, x):
        return type(self).forward(self, x) * 2

    fused, unfused = make_fused_and_unfused(nn.Sequential(Residual()))
    for model in (fused, unfused):
        model[0].forward = types.MethodType(compute_doubled_output, model[0])
    assert_same_step(copy.deepcopy(fused), unfused, make_images())
    assert "instance was replaced" in fusion_report(fused)[0].reason


def test_copy_keeps_an_accelerate_hook_and_the_fusion_below_it(fused_call_counts):
    hooks = pytest.importorskip("accelerate.hooks")

    class Doubling(hooks.ModelHook):
        def post_forward(self, module, output):
            return output * 2

    fused, unfused = make_fused_and_unfused(make_network())
    for model in (fused, unfused):
        hooks.add_hook_to_module(model[3], Doubling())
    copied = copy.deepcopy(fused)
    nn.init.zeros_(fused[3].bn1.weight)
    assert_same_step(copied, unfused, make_images())
    assert runs_every_site_fused(copied, fused_call_counts)


def test_patched_convolution_helper_is_called(bias_folding):
    def convolve_negated(self, input, weight, bias):
        return -nn.functional.conv2d(input, weight, bias)

    model = nn.Sequential(nn.Conv2d(3, 3, 1), TaLU())
    model[0]._conv_forward = types.MethodType(convolve_negated, model[0])
    assert_same_step(*make_fused_and_unfused(model), make_images())


@pytest.mark.parametrize(
    ("model", "recompute", "message"),
    [
        (Residual, False, "fuse: model must be an nn.Module"),
        (Residual(), 1, "fuse: recompute must be a bool, but got 1"),
    ],
)
def test_bad_argument_raises_and_changes_nothing(model, recompute, message):
    state = dict(vars(model))
    with pytest.raises(TypeError, match=message):
        fuse(model, recompute=recompute)
    assert vars(model) == state


def test_time_is_linear_in_the_depth():
    def measure_seconds(depth):
        model = TaLU()
        for _ in range(depth):
            model = nn.Sequential(model, *(nn.Identity() for _ in range(10)))
        start = time.process_time()
        fuse(model)
        return time.process_time() - start

    short, long = (min(measure_seconds(depth) for _ in range(3)) for depth in (10, 80))
    assert long < 32 * short
