"""Every site of torchvision's and timm's networks is found."""

import copy
import pickle
from collections import Counter

import pytest
import torch
from torch import nn

from talu_cuda import TaLU, convert, fuse, fusion_report

from .support import (
    ADD,
    NORM,
    NORM_ADD,
    UNFUSED,
    assert_same_step,
    get_patterns,
    make_fused_and_unfused,
    make_images,
    make_parent,
    make_timm_resnet,
)


def build_model(library, name, **options):
    module = pytest.importorskip(library)
    return (module.create_model if library == "timm" else module.models.get_model)(name, **options)


@pytest.mark.parametrize(
    ("library", "name", "expected"),
    [
        ("torchvision", "resnet18", {NORM: 9, NORM_ADD: 8}),
        ("torchvision", "resnet50", {NORM: 33, NORM_ADD: 16}),
        ("torchvision", "resnext50_32x4d", {NORM: 33, NORM_ADD: 16}),
        ("torchvision", "vgg11_bn", {NORM: 3, f"{NORM} -> max-pool": 5, UNFUSED: 2}),
        ("timm", "resnet18", {NORM: 9, NORM_ADD: 8}),
        ("timm", "resnet26d", {NORM: 19, NORM_ADD: 8}),
        ("timm", "resnetblur18", {NORM: 9, NORM_ADD: 8}),
        ("timm", "mobilenetv2_050", {NORM: 35}),
        ("timm", "regnetx_002", {NORM: 27, NORM_ADD: 13}),
        # The gate stands between the BatchNorm and the add, but a shortcut has a BatchNorm too.
        ("timm", "seresnet18", {NORM: 9, NORM_ADD: 3, ADD: 5, UNFUSED: 8}),
        ("timm", "ecaresnet26t", {NORM: 19, NORM_ADD: 4, ADD: 4}),
    ],
)
def test_every_site_is_found(library, name, expected):
    if name == "regnetx_002":  # An older timm cannot build it on the meta device.
        pytest.importorskip("timm", minversion="1.1")
    with torch.device("meta"):
        model = fuse(convert(build_model(library, name), types=(nn.ReLU, nn.ReLU6)))
    assert Counter(get_patterns(model)) == expected


@pytest.mark.parametrize(
    "options", [{}, {"drop_path_rate": 0.5, "drop_rate": 0.5}, {"block_args": {"attn_layer": "se"}}]
)
def test_timm_results_are_unchanged(options, device, fused_call_counts):
    fused, unfused = make_fused_and_unfused(convert(make_timm_resnet(**options)), device)
    x = torch.randn(4, 3, 33, 33, device=device, dtype=torch.float64)
    for training in (True, False):
        fused_call_counts.clear()
        assert_same_step(fused.train(training), unfused.train(training), x, tolerance=1e-7)
        assert fused_call_counts == Counter(
            2 * [site.pattern for site in fusion_report(fused).fused]
        )
    torch.testing.assert_close(fused.forward_features(x), unfused.forward_features(x))


def test_timm_switches_still_work():
    fused, unfused = make_fused_and_unfused(convert(make_timm_resnet()))
    for model in (fused, unfused):
        model.set_grad_checkpointing()
        model.reset_classifier(0)
    assert_same_step(fused, unfused, torch.randn(4, 3, 33, 33, dtype=torch.float64), tolerance=1e-7)


def test_torchvision_results_are_unchanged(device, fused_call_counts):
    resnet = pytest.importorskip("torchvision.models.resnet")
    shortcut = nn.Sequential(nn.Conv2d(3, 8, 1, 2), nn.BatchNorm2d(8))
    model = nn.Sequential(resnet.Bottleneck(3, 2, 2, shortcut), resnet.BasicBlock(8, 8))
    fused, unfused = make_fused_and_unfused(convert(model), device)
    assert_same_step(fused, unfused, torch.randn(4, 3, 6, 6, device=device, dtype=torch.float64))
    assert fused_call_counts == {NORM: 6, NORM_ADD: 4}


@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.parametrize("track_running_stats", [True, False])
@pytest.mark.parametrize("training", [True, False])
def test_timm_batch_norm_with_activation(
    momentum, track_running_stats, training, bias_folding, fused_call_counts
):
    layer = pytest.importorskip("timm.layers").BatchNormAct2d(
        3, momentum=momentum, track_running_stats=track_running_stats
    )
    model = convert(nn.Sequential(nn.Conv2d(3, 3, 1), layer, nn.MaxPool2d(2))).train(training)
    fused, unfused = make_fused_and_unfused(model)
    assert_same_step(fused, unfused, make_images())
    assert fused_call_counts == {f"bias -> {NORM} -> max-pool": 2}
    assert fusion_report(fused, make_images())[0].layer == "1"


def test_frozen_resnet_report_matches_what_runs(fused_call_counts):
    frozen = pytest.importorskip("torchvision.ops").FrozenBatchNorm2d
    model = fuse(convert(build_model("torchvision", "resnet18", norm_layer=frozen)))
    model(x := torch.randn(2, 3, 32, 32))
    # With a downsampling shortcut, the fused op would save one tensor more.
    expected = {"scale -> shift -> TaLU": 9, "scale -> shift -> add -> TaLU": 5}
    assert fused_call_counts == expected
    assert Counter(get_patterns(model)) == expected | {UNFUSED: 3}
    assert fusion_report(model, x) == fusion_report(model)


def test_converted_function_calls_are_fused(fused_call_counts):
    googlenet = pytest.importorskip("torchvision.models.googlenet")
    model = convert(googlenet.Inception(3, 2, 2, 2, 2, 2, 2), functional=True)
    fused, unfused = make_fused_and_unfused(model)
    assert_same_step(pickle.loads(pickle.dumps(fused)), unfused, make_images())
    assert fused_call_counts == {NORM: 12}


@pytest.mark.slow
def test_llama_mlp_is_fused(fused_call_counts):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    model = llama.LlamaMLP(llama.LlamaConfig(hidden_size=32, intermediate_size=8))
    model.act_fn = TaLU(init=0.5)
    assert_same_step(*make_fused_and_unfused(model), torch.randn(2, 3, 32, dtype=torch.float64))
    assert fused_call_counts == {"TaLU -> multiply": 2}


def run_gated_mlp(self, x):
    return self.down_proj(self.act(self.gate_proj(x)) * self.up_proj(x))


@pytest.mark.slow
@pytest.mark.parametrize("targets", [["up_proj"], ["gate_proj", "up_proj", "down_proj"]])
@pytest.mark.parametrize("fuses_first", [False, True])
def test_gated_mlp_stays_fused_under_lora(targets, fuses_first, fused_call_counts):
    peft = pytest.importorskip("peft")
    layers = {f"{name}_proj": nn.Linear(5, 5) for name in ("gate", "up", "down")}
    unfused = make_parent(run_gated_mlp, **layers).double()
    fused = fuse(copy.deepcopy(unfused)) if fuses_first else copy.deepcopy(unfused)
    for model in (fused, unfused):
        torch.manual_seed(0)
        options = {"r": 2, "lora_dropout": 0.2, "init_lora_weights": False}
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=targets, **options), model)
    fuse(fused, recompute=fuses_first)
    assert_same_step(fused, unfused, make_images())
    assert fused_call_counts == {"TaLU -> multiply": 2}
    assert get_patterns(fused)[0] == "TaLU -> multiply"
    # A hook inside the adapter is unknown code, which may change what the TaLU reads.
    for model in (fused, unfused):
        alpha = model.act.alpha.requires_grad_(False)
        hook = lambda *_, alpha=alpha: (alpha.data.mul_(2), None)[1]  # noqa: E731
        model.up_proj.lora_A["default"].register_forward_hook(hook)
    assert_same_step(fused, unfused, make_images())


@pytest.mark.slow
def test_prediction_claims_no_site_of_mixtral():
    mixtral = pytest.importorskip("transformers.models.mixtral")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 8}
    config = mixtral.MixtralConfig(num_attention_heads=2, num_key_value_heads=2, **sizes)
    model = fuse(convert(mixtral.MixtralModel(config), types=("SiLUActivation",)))
    (site,) = fusion_report(model)
    assert not site.fused
    assert "a decorator decides" in site.reason


def build_diffusers_model(name):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 2}
    if name == "vae":
        blocks = ("DownEncoderBlock2D",) * 2, ("UpDecoderBlock2D",) * 2
        return diffusers.AutoencoderKL(3, 3, *blocks, **sizes), ()
    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    model = diffusers.UNet2DConditionModel(
        8, 3, 3, cross_attention_dim=4, attention_head_dim=2, **blocks, **sizes
    )
    return model, (5, torch.randn(2, 3, 4, dtype=torch.float64))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:convert replaced")
@pytest.mark.parametrize("name", ["unet", "vae"])
def test_every_group_norm_site_of_diffusers_is_fused(name, fused_call_counts):
    model, conditions = build_diffusers_model(name)
    fused, unfused = make_fused_and_unfused(convert(model, types=(nn.SiLU,)), recompute=True)
    x, results = torch.randn(2, 3, 8, 8, dtype=torch.float64), []
    for each in (fused, unfused):
        output = each(x, *conditions).sample
        results.append((output, torch.autograd.grad(output.sin().sum(), list(each.parameters()))))
    torch.testing.assert_close(*results)
    site_names = [
        name
        for name, module in fused.named_modules()
        if type(module) is nn.GroupNorm and name.endswith(("norm1", "norm2", "conv_norm_out"))
    ]
    assert fused_call_counts == {"GroupNorm -> TaLU": len(site_names)}


@pytest.mark.slow
def test_gated_mlp_stays_fused_with_its_talu_in_modules_to_save(fused_call_counts):
    peft = pytest.importorskip("peft")
    layers = {f"{name}_proj": nn.Linear(5, 5) for name in ("gate", "up", "down")}
    config = peft.LoraConfig(target_modules=["up_proj"], r=2, modules_to_save=["act"])
    unfused = peft.inject_adapter_in_model(config, make_parent(run_gated_mlp, **layers).double())
    nn.init.constant_(unfused.act.modules_to_save["default"].alpha, -0.4)
    fused = fuse(copy.deepcopy(unfused))
    for is_enabled in (True, False):
        for model in (fused, unfused):
            model.act.enable_adapters(is_enabled)
        assert_same_step(fused, unfused, make_images())
    assert fused_call_counts == {"TaLU -> multiply": 4}
