"""A fused module runs its own state and its current code, and is freed like any other module."""

import copy
import gc
import inspect
import itertools
import os
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from talu_cuda import fuse

from .support import (
    NORM,
    NORM_ADD,
    Residual,
    assert_same_step,
    get_patterns,
    import_source,
    make_fused_and_unfused,
    make_images,
    make_network,
    make_parent,
)


def copy_public_attributes(target, source):
    for name, value in vars(source).items():
        if not name.startswith("_"):
            setattr(target, name, value)


ATTRIBUTE_COPIERS = {
    "setattr": copy_public_attributes,
    "update": lambda target, source: vars(target).update(vars(source)),
    "keywords": lambda target, source: vars(target).update(**vars(source)),
    "union": lambda target, source: setattr(target, "__dict__", vars(target) | vars(source)),
    "dict.copy": lambda target, source: setattr(target, "__dict__", vars(source).copy()),
    "copy": lambda target, source: setattr(target, "__dict__", copy.copy(vars(source))),
    "deepcopy": lambda target, source: setattr(target, "__dict__", copy.deepcopy(vars(source))),
    "setstate": lambda target, source: target.__setstate__(source.__getstate__()),
}


class Pooled(Residual):
    def forward(self, x):
        return super().forward(x).sum(1)


@pytest.mark.parametrize("copier", ATTRIBUTE_COPIERS)
@pytest.mark.parametrize("is_target_fused", [False, True])
def test_module_that_receives_attributes_runs_its_own_forward(copier, is_target_fused):
    source, target, x = fuse(Residual().double().eval()), Pooled().double().eval(), make_images()
    ATTRIBUTE_COPIERS[copier](fuse(target) if is_target_fused else target, source)
    expected = Pooled.forward(target, x)
    for forward in (target, target.forward, copy.deepcopy(target)):
        torch.testing.assert_close(forward(x), expected)
    assert get_patterns(source) == [NORM, NORM_ADD]


def test_module_that_is_assigned_the_dict_runs_its_own_forward():
    source, target, x = fuse(Residual().double().eval()), Pooled(), make_images()
    expected = Residual.forward(source, x)
    target.__dict__ = source.__dict__
    for _ in range(2):
        for call in (target, target.forward, torch.compile(target, backend="eager")):
            torch.testing.assert_close((call(x), source(x)), (expected.sum(1), expected))
        fuse(source)
    assert get_patterns(source) == [NORM, NORM_ADD]


def test_module_that_shares_the_dict_runs_its_own_forward():
    source, target, x = fuse(Residual().double().eval()), Pooled(), make_images()
    object.__setattr__(target, "__dict__", source.__dict__)
    expected = Residual.forward(source, x)
    torch.testing.assert_close((target(x), source(x)), (expected.sum(1), expected))
    assert target.__dict__ is source.__dict__
    with pytest.raises(RuntimeError, match="Pooled shares the __dict__ of a fused Residual"):
        target.forward(x)
    del source
    torch.testing.assert_close(target.forward(x), expected.sum(1))


def test_deep_copy_of_a_parametrized_module_is_fused():
    model = fuse(Residual())
    model.scale = nn.Parameter(torch.ones(1))
    parametrize.register_parametrization(model, "scale", nn.Tanh())
    fused, unfused = copy.deepcopy(model).double(), Residual().double()
    unfused.load_state_dict(fused.state_dict(), strict=False)
    nn.init.zeros_(model.bn1.weight)
    torch.testing.assert_close(fused(x := make_images()), unfused(x))
    assert get_patterns(fused) == [NORM, NORM_ADD]


@pytest.fixture
def disabled_garbage_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("disabled_garbage_collector")
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    "clone",
    [lambda model: model, copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))],
    ids=["original", "copy", "deepcopy", "pickle"],
)
def test_del_frees_the_parameters_without_the_garbage_collector(clone, recompute):
    model = clone(fuse(make_network().double(), recompute=recompute))
    model(make_images()).sum().backward()
    references = list(map(weakref.ref, itertools.chain(model.modules(), model.parameters())))
    del model
    assert not any(reference() is not None for reference in references)


@pytest.mark.usefixtures("disabled_garbage_collector")
def test_forward_keeps_the_state_alive_while_it_is_held(fused_call_counts):
    fuse(Residual().double())(make_images())  # A lazy import may keep its callers' frames alive.
    fused_call_counts.clear()
    fused, unfused = make_fused_and_unfused(Residual())
    forward, reference, x = fused.forward, weakref.ref(fused.bn1.weight), make_images()
    fused.shortcut = unfused.shortcut = None
    del fused
    torch.testing.assert_close(forward(x).detach(), unfused(x))
    assert fused_call_counts == {NORM: 1, NORM_ADD: 1}
    del forward
    assert reference() is None


def test_finalizer_waits_for_a_held_forward():
    events = []

    class Finalized(Residual):
        def __del__(self):
            events.append("finalized")

    fuse(Finalized().double()).forward(make_images())
    gc.collect()
    assert events == ["finalized"]


@pytest.mark.parametrize("library", ["pickle", "cloudpickle"])
@pytest.mark.parametrize("decorate", [lambda function: function, torch.no_grad()])
def test_forward_is_serializable_alone(library, decorate):
    cls = Residual
    if library == "cloudpickle":
        cls = type("Local", (Residual,), {"forward": decorate(Residual.forward)})
    fused, unfused = make_fused_and_unfused(cls())
    loaded = pickle.loads(pytest.importorskip(library).dumps(fused.forward))
    torch.testing.assert_close(loaded(x := make_images()), unfused(x))


def test_nothing_is_stored_on_classes_or_functions():
    def forward(self, x):
        return self.act(self.bn(x))

    model = make_parent(forward)
    attributes = dict(vars(type(model)))
    fuse(nn.Sequential(model))(make_images(dtype=torch.float32))
    assert (vars(type(model)), vars(forward), vars(nn.Sequential.forward)) == (attributes, {}, {})


MAIN_SCRIPT = """
import pickle, cloudpickle, joblib, torch
from talu_cuda import TaLU, fuse, fusion_report

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.act = torch.nn.BatchNorm1d(3), TaLU()

    def normalize(self, x):
        return self.bn(x)

    def forward(self, x):
        return self.act(self.normalize(x))

models, x = [fuse(Block()), Block()], torch.randn(4, 3)
for model, site_count in zip(models, (1, 0)):
    joblib.hash(model)
    loaded = pickle.loads(cloudpickle.dumps(model))
    torch.testing.assert_close(loaded(x), model(x))
    assert len(fusion_report(loaded).fused) == site_count
outputs = joblib.Parallel(2, batch_size=2)(joblib.delayed(model)(x) for model in models)
torch.testing.assert_close(outputs, [model(x) for model in models])
"""


@pytest.mark.slow
def test_class_defined_in_main_is_serializable(tmp_path):
    pytest.importorskip("cloudpickle"), pytest.importorskip("joblib")
    (path := tmp_path / "script.py").write_text(MAIN_SCRIPT)
    subprocess.run([sys.executable, path], check=True)


@pytest.mark.parametrize("keeps_wrapper", [False, True])
def test_fuse_restores_the_root_after_unwrap_model(keeps_wrapper, fused_call_counts):
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    try:
        model = accelerator.prepare(fuse(Residual()))
        model = fuse(accelerator.unwrap_model(model, keep_fp32_wrapper=keeps_wrapper))
        model(make_images(dtype=torch.float32))
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert fused_call_counts == {NORM: 1, NORM_ADD: 1}


RELOADED_SOURCE = """
import torch
from tests.fusion.support import Parts

class Block(Parts):
    def normalize(self, x):
        return self.bn(x * 2)

    {decorator}
    def forward(self, x):
        out = self.normalize(x)
        return self.act(out) * 3
"""


@pytest.mark.parametrize("edit", [("* 3", "* 4"), ("x * 2", "x.sin()")], ids=["forward", "helper"])
@pytest.mark.parametrize(
    ("is_full_reload", "decorator"),
    [(False, ""), (True, ""), (True, "@torch.enable_grad()")],
    ids=["patch", "reload", "decorated"],
)
def test_autoreload_takes_effect(
    tmp_path, monkeypatch, decorator, edit, is_full_reload, fused_call_counts
):
    autoreload = pytest.importorskip("IPython.extensions.autoreload")
    source, path = RELOADED_SOURCE.format(decorator=decorator), tmp_path / "reloaded.py"
    module = import_source(path, source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setitem(sys.modules, "reloaded", module)
    fused, unfused = make_fused_and_unfused(nn.Sequential(module.Block()))
    before, _ = fused(x := make_images()), unfused(x)

    path.write_text(source.replace(*edit))
    os.utime(path, (0, 0))
    if is_full_reload:
        autoreload.superreload(module)
    else:
        with monkeypatch.context() as patch:
            patch.setattr(autoreload.DeduperReloader, "update_sources", lambda self: None)
            reloader = autoreload.DeduperReloader()
            reloader.source_by_modname["reloaded"] = source
            assert reloader.maybe_reload_module(module)

    assert_same_step(fused, unfused, x)
    fused_call_counts.clear()
    assert not torch.allclose(fused(x), before)
    assert fused_call_counts == {NORM: 1}
    assert inspect.signature(fused[0].forward) == inspect.signature(unfused[0].forward)


def test_forward_supports_a_weak_method():
    model, x = fuse(Residual().double().eval()), make_images()
    torch.testing.assert_close(weakref.WeakMethod(model.forward)()(x), Residual.forward(model, x))
