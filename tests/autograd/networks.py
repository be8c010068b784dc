"""A small member of each model family in the coverage table of docs/fusing.md."""

from functools import partial

import pytest
import torch
from torch import nn


class InstanceNormBlock(nn.Module):
    """MONAI's residual block. InstanceNorm returns a view, which the activation overwrites."""

    def __init__(self, input_channels, output_channels, stride=1):
        super().__init__()
        self.conv1 = nn.Conv3d(input_channels, output_channels, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv3d(output_channels, output_channels, 3, 1, 1, bias=False)
        self.conv3 = nn.Conv3d(input_channels, output_channels, 1, stride, bias=False)
        self.norm1, self.norm2, self.norm3 = (
            nn.InstanceNorm3d(output_channels, affine=True) for _ in range(3)
        )
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.relu(self.norm1(self.conv1(x)))
        out = self.norm2(self.conv2(out))
        out += self.norm3(self.conv3(x))
        return self.relu(out)


class InstanceNormUNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.bottleneck = InstanceNormBlock(3, 2), InstanceNormBlock(2, 4, stride=2)
        self.upsample, self.decoder = nn.ConvTranspose3d(4, 2, 2, 2), InstanceNormBlock(4, 2)

    def forward(self, images):
        skip = self.encoder(images[..., :4, :16].unflatten(-1, (4, 4)))
        return self.decoder(torch.cat([self.upsample(self.bottleneck(skip)), skip], 1))


class YoloC2f(nn.Module):
    """Its layers share one activation, and its bottleneck reads half of a tensor."""

    def __init__(self):
        super().__init__()
        act = nn.ReLU(inplace=True)
        self.first, self.bottleneck, self.last = (
            nn.Sequential(nn.Conv2d(*channels, 1), nn.BatchNorm2d(channels[1]), act)
            for channels in ((3, 4), (2, 2), (6, 3))
        )

    def forward(self, x):
        parts = list(self.first(x).chunk(2, 1))
        parts.append(parts[-1] + self.bottleneck(parts[-1]))
        return self.last(torch.cat(parts, 1))


def import_torchvision_models():
    return pytest.importorskip("torchvision.models")


def build_torchvision_model(name, **options):
    return import_torchvision_models().get_model(name, num_classes=3, **options)


def build_resnet(block_name, **options):
    resnet = import_torchvision_models().resnet
    model = resnet.ResNet(getattr(resnet, block_name), [2, 1, 1, 1], **options)
    model.layer3 = model.layer4 = model.fc = nn.Identity()
    return model


def build_vgg():
    return import_torchvision_models().vgg.make_layers([4, 4, "M", 8, "M"], batch_norm=True)


def build_densenet():
    return import_torchvision_models().DenseNet(4, (2, 2), 8, num_classes=3)


def build_googlenet():
    googlenet = pytest.importorskip("torchvision.models.googlenet")
    return nn.Sequential(googlenet.BasicConv2d(3, 4, kernel_size=3), googlenet.Inception(*[4] * 7))


def build_inception():
    inception = import_torchvision_models().inception
    stem = inception.BasicConv2d(3, 4, kernel_size=3, stride=4)
    return nn.Sequential(stem, inception.InceptionA(4, 4), inception.InceptionC(228, 4))


def build_efficientnet():
    efficientnet = import_torchvision_models().efficientnet
    stages = [efficientnet.MBConvConfig(ratio, 3, 2, 8, 8, 2) for ratio in (1, 4)]
    return efficientnet.EfficientNet(stages, dropout=0.2, num_classes=3)


def build_regnet():
    regnet = import_torchvision_models().regnet
    blocks = regnet.BlockParams([1, 2], [8, 16], [8, 8], [1.0, 1.0], [2, 2], se_ratio=0.25)
    return regnet.RegNet(blocks, num_classes=3, stem_width=8)


def build_shufflenet():
    return import_torchvision_models().ShuffleNetV2([2, 2, 1], [4, 8, 8, 8, 8], num_classes=3)


def build_segmentation_model(name):
    models = import_torchvision_models()
    segmentation, stages = models.segmentation, models.mobilenet_v3_small().features[:4]
    outputs = {"1": "low", "3": "high"} if name == "lraspp" else {"3": "out"}
    backbone = models._utils.IntermediateLayerGetter(stages, outputs)
    if name == "lraspp":
        return segmentation.LRASPP(backbone, 16, 24, num_classes=3, inter_channels=8)
    if name == "fcn":
        return segmentation.FCN(backbone, segmentation.fcn.FCNHead(24, 3))
    return segmentation.DeepLabV3(backbone, segmentation.deeplabv3.DeepLabHead(24, 3))


def build_timm_model(name, **options):
    return pytest.importorskip("timm").create_model(name, num_classes=3, **options)


def build_timm_stages(name, index):
    """The stem and the stages up to ``index``, for a family whose smallest member is large."""
    return build_timm_model(name, features_only=True, out_indices=(index,))


def build_transformers_resnet():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2])
    return transformers.ResNetModel(config)


_SMALL_RESNET = {"layers": (2, 1, 1, 1), "channels": (16, 16, 16, 16)}

BUILDERS = {
    "instance_norm_unet": InstanceNormUNet,
    "yolo": YoloC2f,
    "torchvision_resnet": partial(build_resnet, "BasicBlock"),
    "torchvision_resnext": partial(build_resnet, "Bottleneck", groups=4, width_per_group=2),
    "torchvision_vgg": build_vgg,
    "torchvision_densenet": build_densenet,
    "torchvision_googlenet": build_googlenet,
    "torchvision_inception": build_inception,
    "torchvision_mobilenet_v2": partial(build_torchvision_model, "mobilenet_v2", width_mult=0.1),
    "torchvision_mobilenet_v3": partial(
        build_torchvision_model, "mobilenet_v3_small", width_mult=0.1
    ),
    "torchvision_efficientnet": build_efficientnet,
    "torchvision_mnasnet": lambda: import_torchvision_models().MNASNet(0.1, num_classes=3),
    "torchvision_regnet": build_regnet,
    "torchvision_shufflenet": build_shufflenet,
    "torchvision_fcn": partial(build_segmentation_model, "fcn"),
    "torchvision_deeplabv3": partial(build_segmentation_model, "deeplabv3"),
    "torchvision_lraspp": partial(build_segmentation_model, "lraspp"),
    "timm_resnet_d": partial(build_timm_model, "resnet26d", **_SMALL_RESNET),
    "timm_seresnet": partial(build_timm_model, "seresnet18", **_SMALL_RESNET),
    "timm_resnetv2": partial(build_timm_model, "resnetv2_50", layers=(2, 1), width_factor=0.125),
    "timm_res2net": partial(build_timm_model, "res2net50_26w_4s", **_SMALL_RESNET),
    "timm_regnet": partial(build_timm_stages, "regnety_002", 3),
    "timm_efficientnet": partial(build_timm_model, "test_efficientnet"),
    "timm_mobilenetv3": partial(build_timm_model, "mobilenetv3_small_050"),
    "timm_densenet": partial(build_timm_model, "densenet121", growth_rate=4, block_config=(2, 2)),
    "timm_dla": partial(build_timm_stages, "dla46_c", 3),
    "timm_vovnet": partial(build_timm_stages, "ese_vovnet19b_slim_dw", 2),
    "timm_cspnet": partial(build_timm_stages, "cs3darknet_focus_s", 1),
    "timm_repvgg": partial(build_timm_stages, "repvgg_a0", 2),
    "timm_ghostnet": partial(build_timm_model, "ghostnet_050"),
    "timm_hrnet": partial(build_timm_model, "hrnet_w18_small", head=""),
    "transformers_resnet": build_transformers_resnet,
}
