"""The built-in backbones."""

from feddg.core.registry import Entry, Registry

BACKBONES = Registry(
    "backbone",
    {
        "resnet18": Entry("feddg.models.resnet18:ResNet18", "ResNet-18 with ImageNet weights, as in MCSAD"),
        "resnet18_levelled": Entry("feddg.models.resnet18:LevelledResNet18", "ResNet-18 on levelled colours"),
        "resnet18_short": Entry("feddg.models.resnet18:ShortResNet18", "ResNet-18 without its last stage"),
        "mobilenet": Entry("feddg.models.timm_backbone:MobileNet", "MobileNetV1, FedPartWhole's CNN baseline"),
        "ccnet": Entry("feddg.models.part_whole.ccnet:CCNet", "FedPartWhole's network on SAM's masks"),
        "agglomerator": Entry(
            "feddg.models.part_whole.agglomerator:Agglomerator", "CCNet's columns, with a learnt initial state"
        ),
        "probe": Entry("feddg.models.probe:Probe", "A linear head on frozen encoders"),
        "lora": Entry("feddg.models.lora:LoRA", "Low-rank updates to an encoder's last blocks"),
        "ensemble": Entry("feddg.models.ensemble:Ensemble", "A head on a frozen encoder, with a trained network"),
        "frozen": Entry("feddg.models.probe:Frozen", "A linear head on the parts cache's whole-image feature"),
        "tiny_cnn": Entry("feddg.models.tiny_cnn:TinyCNN", "A small untrained CNN, for quick trials"),
        "timm:<model>": Entry("feddg.models.timm_backbone:Timm", "Any CNN or ViT of timm, as in timm:resnet50"),
    },
)
