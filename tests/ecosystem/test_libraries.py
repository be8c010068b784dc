"""timm, torchvision, transformers and accelerate."""

import copy

import accelerate
import pytest
import timm
import torch
import torchvision
import transformers
from timm.layers import convert_sync_batchnorm
from timm.models.resnet import BasicBlock, ResNet
from timm.utils import freeze, unfreeze
from torch import nn
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.models.feature_extraction import create_feature_extractor
from torchvision.models.googlenet import Inception as GoogLeNetBlock
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d

from talu_cuda import BatchNormTaLU2d, TaLU, convert, fuse

from ..conversion.support import ReluAsTalu, assert_raises_without_mutation, get_warning_lines
from .models import assert_close, make_images, make_oracle, randomize_parameters, run_training_step


def get_instances(model, cls):
    return [module for module in model.modules() if isinstance(module, cls)]


TIMM_MODELS = {
    "resnet": lambda: ResNet(
        BasicBlock, (1, 1, 1, 1), channels=(8, 8, 8, 8), num_classes=2, act_layer=TaLU
    ),
    "efficientnet": lambda: timm.create_model("test_efficientnet", num_classes=2, act_layer=TaLU),
}


@pytest.mark.parametrize("prepare", [lambda model: model, fuse], ids=["unfused", "fused"])
@pytest.mark.parametrize("name", TIMM_MODELS)
def test_timm_act_layer(device, name, prepare):
    model = randomize_parameters(TIMM_MODELS[name]()).to(device, torch.float64)
    assert get_instances(model, TaLU)
    oracle, x = make_oracle(model), make_images(model, 4, 40)
    assert_close(run_training_step(prepare(model), x), run_training_step(oracle, x))


def test_timm_freeze_keeps_the_activation(model):
    pytest.importorskip("timm", minversion="1.1")
    oracle, x = make_oracle(model).eval(), make_images(model)
    freeze(model)
    assert get_instances(model, FrozenBatchNorm2d) and not get_instances(model, nn.BatchNorm2d)
    assert not any(parameter.requires_grad for parameter in model.parameters())
    assert_close(model.to(x)(x), oracle(x))
    unfreeze(model)
    assert_close(run_training_step(model.to(x).train(), x)["output"], oracle.train()(x))


@pytest.mark.parametrize(
    "converter", [convert_sync_batchnorm, nn.SyncBatchNorm.convert_sync_batchnorm]
)
def test_sync_batch_norm_converters_keep_the_activation(model, converter):
    oracle, x = make_oracle(model), make_images(model)
    model = converter(model)
    assert len(get_instances(model, nn.SyncBatchNorm)) == 2
    assert_close(run_training_step(model, x), run_training_step(oracle, x))


@pytest.mark.parametrize(
    "layers",
    [{"activation_layer": TaLU}, {"norm_layer": BatchNormTaLU2d, "activation_layer": None}],
    ids=["activation", "block"],
)
@pytest.mark.parametrize("prepare", [lambda model: model, fuse], ids=["unfused", "fused"])
def test_torchvision_conv_norm_activation(device, layers, prepare):
    model = randomize_parameters(Conv2dNormActivation(3, 4, **layers)).to(device, torch.float64)
    assert len(get_instances(model, TaLU)) == 1
    oracle, x = make_oracle(model), make_images(model)
    assert_close(run_training_step(prepare(model), x), run_training_step(oracle, x))


def test_torchvision_feature_extractor_keeps_the_node_names():
    block = torchvision.models.resnet.BasicBlock(3, 3)
    original, x = nn.Sequential(block).eval(), make_images(block)
    converted, names = convert(copy.deepcopy(original), init=0), ["0.relu", "0.relu_1"]
    actual, expected = (create_feature_extractor(m, names)(x) for m in (converted, original))
    assert_close(actual, expected, torch.float32)


FUNCTIONAL_MODELS = {
    "GoogLeNet": (lambda: GoogLeNetBlock(3, 2, 2, 2, 2, 2, 2), 6),
    "Inception": (lambda: torchvision.models.inception.InceptionB(3), 4),
    "DenseNet": (lambda: torchvision.models.DenseNet(2, (1, 1), 4, num_classes=2), 7),
    "detection head": (lambda: TwoMLPHead(3 * 16 * 16, 4), 2),
}


@pytest.mark.filterwarnings("error:convert")
@pytest.mark.parametrize("name", FUNCTIONAL_MODELS)
def test_torchvision_functional_relu_is_converted(name):
    build, talu_count = FUNCTIONAL_MODELS[name]
    model = build().double().eval()
    x = make_images(model, 2, 16)
    with ReluAsTalu(0.5):
        expected = model(x)
    assert_close(convert(model, init=0.5, functional=True)(x), expected)
    assert len(get_instances(model, TaLU)) == talu_count


def test_torchvision_fcos_keeps_its_clamp_by_following_the_warning():
    def build():
        return torchvision.models.detection.fcos.FCOSHead(32, 1, 2, num_convs=1)

    _, line = get_warning_lines(build())
    name = line.partition("may be a clamp: keep it with exclude=")[2].strip("'")
    assert name == "regression_head.forward_relu_0"
    features = [torch.randn(2, 32, 4, 4)]
    assert convert(build(), functional=True)(features)["bbox_regression"].min() < 0
    assert convert(build(), functional=True, exclude=name)(features)["bbox_regression"].min() == 0


TINY = {"vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
PER_CHANNEL_MODELS = {
    "Llama": (
        lambda: transformers.LlamaModel(transformers.LlamaConfig(**TINY, intermediate_size=12)),
        "SiLUActivation",
        [(12, -1)],
    ),
    "GPT-2": (
        lambda: transformers.GPT2Model(transformers.GPT2Config(**TINY)),
        "NewGELUActivation",
        [(32, -1)],
    ),
    "ResNet": (lambda: torchvision.models.resnet.BasicBlock(3, 3), "ReLU", [(3, 1)]),
    "GoogLeNet": (
        lambda: GoogLeNetBlock(3, 2, 3, 4, 5, 6, 7),
        "ReLU",
        [(n, 1) for n in range(2, 8)],
    ),
    "timm": (lambda: timm.layers.ConvNormAct(3, 5, 3, 2, padding="same"), "ReLU", [(5, 1)]),
}


@pytest.mark.filterwarnings("error:convert")
@pytest.mark.parametrize("name", PER_CHANNEL_MODELS)
def test_per_channel_follows_the_producing_layer(name):
    build, types, expected = PER_CHANNEL_MODELS[name]
    options = {"types": types, "init": "match", "functional": True, "per_channel": True}
    model = convert(build(), **options)
    assert [(act.num_parameters, act.dim) for act in get_instances(model, TaLU)] == expected


def test_timm_norm_with_an_activation_is_converted_and_never_deleted():
    model = nn.Sequential(timm.layers.BatchNormAct2d(4))
    assert_raises_without_mutation(model, ValueError, "BatchNormAct2d", types=type(model[0]))
    assert type(convert(model)[0].act) is TaLU


RESNET_CONFIG = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1]}


def make_talu_resnet_class(**options):
    class TaLUResNet(transformers.ResNetModel):
        def __init__(self, config):
            super().__init__(config)
            fuse(convert(self, init=0.25, **options))

    return TaLUResNet


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("trainable", [None, False])
def test_transformers_loads_relu_and_talu_checkpoints(tmp_path, trainable, dtype):
    config = transformers.ResNetConfig(**RESNET_CONFIG, layer_type="basic")
    transformers.ResNetModel(config).save_pretrained(tmp_path / "relu")
    cls = make_talu_resnet_class(trainable=trainable)
    model = cls.from_pretrained(tmp_path / "relu", dtype=dtype)
    alphas = [act.alpha for act in get_instances(model, TaLU)]
    assert [(alpha.item(), alpha.dtype) for alpha in alphas] == [(0.25, torch.float32)] * 5

    randomize_parameters(model).save_pretrained(tmp_path / "talu")
    loaded = cls.from_pretrained(tmp_path / "talu", dtype=dtype)
    assert {act.alpha.requires_grad for act in get_instances(loaded, TaLU)} == {trainable is None}
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    x = make_images(loaded.float(), 2, 16)
    expected = make_oracle(model)(x.double()).last_hidden_state
    assert_close(loaded(x).last_hidden_state, expected, torch.float32)


def test_transformers_initialization_keeps_a_trained_alpha(tmp_path):
    transformers.ResNetModel(transformers.ResNetConfig(**RESNET_CONFIG)).save_pretrained(tmp_path)
    model = randomize_parameters(convert(transformers.ResNetModel.from_pretrained(tmp_path)))
    expected = copy.deepcopy(model.state_dict())
    model.initialize_weights()  # What building a larger model around this one does.
    assert_close(model.state_dict(), expected)


class FunctionalLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.act = nn.Linear(4, 4), nn.ReLU()

    def forward(self, x):
        return torch.relu(self.act(self.fc(x)) * 2)


def test_accelerate_offloaded_layer_is_converted(tmp_path):
    model, x = nn.Sequential(FunctionalLayer(), FunctionalLayer()), torch.randn(8, 4)
    with ReluAsTalu(0.5):
        expected = model(x)
    accelerate.dispatch_model(model, {"0": "cpu", "1": "disk"}, offload_dir=tmp_path)
    assert model[1].fc.weight.is_meta
    assert_close(convert(model, init=0.5, functional=True)(x), expected, torch.float32)


def test_accelerate_preloaded_module_is_rejected():
    model = nn.Sequential(FunctionalLayer())
    accelerate.cpu_offload(model, "cpu", preload_module_classes=["FunctionalLayer"])
    assert_raises_without_mutation(model, ValueError, r"model\.0 \(FunctionalLayer\).*offload")
