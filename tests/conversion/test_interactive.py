"""Converted models in a notebook: IPython's autoreload, and classes that __main__ defines."""

import gc
import importlib
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from talu_cuda import convert, fuse

from .support import ReluAsTalu

SOURCE = """
import torch
from torch.nn import functional as F


class Base(torch.nn.Module):
    def forward(self, x, shift=0):
        return F.relu(x + 1) + shift


class Net(Base):
    def forward(self, x):
        y = self.extract(x)
        return F.relu(super(Net, self).forward(y) * 2)

    def extract(self, x):
        return F.relu(x * 3)
"""


@pytest.fixture(params=["patch", "full"])
def notebook(request, tmp_path, monkeypatch):
    """An imported `SOURCE`, and a function that edits it and runs either mode of autoreload."""
    path = tmp_path / "edited_model.py"
    path.write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    module = importlib.import_module(path.stem)
    reloader = pytest.importorskip("IPython.extensions.autoreload").ModuleReloader()
    reloader.enabled, reloader.check_all = True, False
    reloader.deduper_reloader.enabled = request.param == "patch"
    reloader.mark_module_reloadable(path.stem)
    reloader.check()

    def edit(old, new):
        assert old in path.read_text()
        modification_time = path.stat().st_mtime + 2
        path.write_text(path.read_text().replace(old, new))
        os.utime(path, (modification_time, modification_time))
        reloader.check()
        assert not reloader.failed

    gc.freeze()  # A full reload scans the heap for each class.
    yield SimpleNamespace(module=module, edit=edit)
    gc.unfreeze()
    del sys.modules[path.stem]


def assert_matches_source(model, notebook, method="__call__"):
    x = torch.randn(8, 4)
    with ReluAsTalu(0.5):
        expected = getattr(notebook.module.Net(), method)(x)
    assert_close(getattr(model, method)(x), expected)


@pytest.mark.parametrize("prepare", [lambda model: model, fuse], ids=["unfused", "fused"])
def test_model_runs_each_edit(notebook, prepare):
    model = prepare(convert(notebook.module.Net(), init=0.5, functional=True))
    for old, new in [("* 2", "* 5"), ("x + 1", "x - 1"), ("(x)\n", "(x)\n        y = -y\n")]:
        notebook.edit(old, new)
        assert_matches_source(model, notebook)
    notebook.edit("x * 3", "x * 7")
    assert_matches_source(model, notebook, "extract")
    assert_matches_source(convert(notebook.module.Net(), init=0.5, functional=True), notebook)


@pytest.mark.parametrize("new", ["F.relu(F.relu(x))", "x"])
def test_edit_that_changes_the_call_sites_raises(notebook, new):
    model = convert(notebook.module.Net(), functional=True)
    notebook.edit("F.relu(x * 3)", new)
    with pytest.raises(Exception, match=r"Net was converted with .*extract_relu_0.* has changed"):
        model(torch.ones(1))


def test_edited_default_is_never_stale(notebook):
    model = convert(notebook.module.Base(), functional=True)
    notebook.edit("shift=0", "shift=3")
    with pytest.raises(Exception, match=r"default of 'shift' in Base\.forward .*repeat this call"):
        model(torch.ones(1))
    assert model(torch.ones(1)).item() == 5


JOBLIB_SCRIPT = """
import pickle
import joblib
import torch
from talu_cuda import convert, fuse
from tests.conversion.test_functional import Base

registry = {}

class Registered(Base):
    def __init_subclass__(cls):
        registry.setdefault(cls.__name__, []).append(cls)

class Net(Registered):
    def forward(self, x):
        return torch.relu(super().forward(x) * 2)

def run(model, x):
    return model(x).detach(), model

x = torch.randn(8, 4)
models = [convert(cls(), functional=True) for cls in (Net, Base, Net)]
models += [fuse(models.pop()), Net()]
results = joblib.Parallel(2, batch_size=4)(joblib.delayed(run)(model, x) for model in models)
for model, (output, returned) in zip(models, results, strict=True):
    assert torch.equal(output, model(x)) and torch.equal(returned(x), output)
    assert torch.equal(pickle.loads(pickle.dumps(returned))(x), output)
assert type(models[0]) not in registry["Net"]
"""


@pytest.mark.slow
def test_joblib_runs_and_returns_models_of_a_main_class(tmp_path):
    (script := tmp_path / "main.py").write_text(JOBLIB_SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, script], env=environment, check=True, timeout=600)
