"""Checkpoints that any release wrote must still load, and give the same outputs.

Never change or delete a file under checkpoints/. `python -m tests.test_checkpoints` adds the
current version's, with expected outputs computed in float64 by PyTorch's own operators.
"""

import copy
import importlib
from pathlib import Path

import pytest
import torch
from torch import nn

import talu_cuda
from talu_cuda import BatchNormTaLU1d, BatchNormTaLU2d, BatchNormTaLU3d, TaLU

CHECKPOINT_DIRECTORY = Path(__file__).with_name("checkpoints")


def build_fused_model():
    layers = (nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU(inplace=True))
    return talu_cuda.fuse(talu_cuda.convert(nn.Sequential(*layers)))


class FunctionalBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn = nn.BatchNorm2d(3)

    def forward(self, x):
        return torch.relu(self.bn(x))


def build_functional_model():
    return talu_cuda.fuse(talu_cuda.convert(FunctionalBlock(), functional=True), recompute=True)


# How to build each model, and the rank of its input.
MODELS = {
    "talu": (lambda: TaLU(3), 2),
    "fixed_talu": (lambda: TaLU(trainable=False, inplace=True), 2),
    "block_1d": (lambda: BatchNormTaLU1d(3, momentum=None), 3),
    "block_2d": (lambda: BatchNormTaLU2d(3, num_parameters=3), 4),
    "block_3d": (lambda: BatchNormTaLU3d(3, bias=False), 5),
    "fused": (build_fused_model, 4),
    "functional": (build_functional_model, 4),
}
CHECKPOINTS = sorted(CHECKPOINT_DIRECTORY.glob("*/*.state.pt"))


def get_model_name(path):
    return path.name.removesuffix(".state.pt")


parametrize_checkpoints = pytest.mark.parametrize(
    "path", CHECKPOINTS, ids=lambda path: f"{path.parent.name}-{get_model_name(path)}"
)


def assert_outputs_match(model, saved):
    for mode in ("eval", "train"):
        output = model.train(mode == "train")(saved["input"].clone())
        torch.testing.assert_close(output, saved[mode].float())


@parametrize_checkpoints
def test_state_dict_loads(path, backend, device):
    saved = torch.load(path, map_location=device)
    model = MODELS[get_model_name(path)][0]().to(device)
    model.load_state_dict(saved["state"])
    assert_outputs_match(model, saved)


@parametrize_checkpoints
def test_pickled_module_loads(path, backend, device):
    pickled = path.with_name(f"{get_model_name(path)}.module.pt")
    model = torch.load(pickled, map_location=device, weights_only=False)
    built = MODELS[get_model_name(path)][0]().to(device)
    assert repr(model) == repr(built)
    assert talu_cuda.fusion_report(model) == talu_cuda.fusion_report(built)
    assert_outputs_match(model, torch.load(path, map_location=device))


def test_this_version_has_its_checkpoints():
    current = [
        get_model_name(path) for path in CHECKPOINTS if path.parent.name == talu_cuda.__version__
    ]
    assert sorted(current) == sorted(MODELS)


def compute_expected_output(model, x):
    """Every model here is a chain of its leaves."""
    for leaf in copy.deepcopy(model).double().modules():
        if isinstance(leaf, TaLU):
            x = torch.where(x > 0, x, leaf.alpha.view(-1, *[1] * (x.dim() - 2)) * x.tanh())
        elif not list(leaf.children()):
            x = leaf(x)
    return x


@torch.no_grad()
def write_checkpoints():
    directory = CHECKPOINT_DIRECTORY / talu_cuda.__version__
    directory.mkdir(parents=True)
    torch.manual_seed(0)
    for name, (build, rank) in MODELS.items():
        model, x = build(), torch.randn(4, 3, *[2] * (rank - 2))
        for tensor in model.state_dict().values():
            tensor.copy_(torch.rand(tensor.shape) + 0.5)
        saved = {"state": model.state_dict(), "input": x}
        for mode in ("eval", "train"):
            saved[mode] = compute_expected_output(model.train(mode == "train"), x.double())
        torch.save(saved, directory / f"{name}.state.pt")
        torch.save(model, directory / f"{name}.module.pt")


if __name__ == "__main__":
    # Imported again, so that pickles name this module instead of __main__.
    importlib.import_module("tests.test_checkpoints").write_checkpoints()
