"""For each export, one line of Python that rebuilds the network without this package. It sets `model` from `FILE`."""

from typing import Any

from torch import nn

from moco.config.spec import CUSTOM, VIT_WIDTHS, EncoderSpec
from moco.models.backbones import TIMM, Headed
from moco.models.transformers import HUGGING_FACE

RESNETS = ("resnet", "resnext", "wide_resnet")


def timm_model(spec: EncoderSpec, outputs: int = 0) -> dict[str, Any] | None:
    """The arguments of timm.create_model. timm's RegNets have other keys, and it has no ShuffleNet."""
    arguments: dict[str, Any] = {"num_classes": outputs} | ({"in_chans": spec.channels} if spec.channels else {})
    if spec.arch in VIT_WIDTHS:
        name = f"{spec.arch.replace('_conv', '')}_patch16_224"
        arguments |= {"num_heads": spec.heads, "img_size": spec.image_size, "patch_size": spec.patch}
        return {"model_name": name, **arguments} | ({"depth": 11} if "_conv" in spec.arch else {})
    if spec.arch.startswith((*RESNETS, TIMM)):
        return {"model_name": spec.arch.removeprefix(TIMM), **arguments}
    return None


def is_torchvisions(arch: str) -> bool:
    return arch.startswith((*RESNETS, "regnet", "shufflenet"))


def stem_changes(network: Any, spec: EncoderSpec) -> list[str]:
    """Assignments that make the library's network ours, without the `model.` before each."""
    if "_conv" in spec.arch and spec.arch in VIT_WIDTHS:
        return [f"patch_embed.proj = {_code(network.patch_embed['proj'])}"]
    if not is_torchvisions(spec.arch) or (spec.stem != "small" and (spec.channels or 3) == 3):
        return []
    first = "conv1" if spec.arch.startswith(RESNETS) else "stem.0" if spec.arch.startswith("regnet") else "conv1.0"
    changes = [f"{first.replace('.0', '[0]')} = {_code(network.get_submodule(first))}"]
    return changes + (["maxpool = Identity()"] if spec.stem == "small" and hasattr(network, "maxpool") else [])


def load_line(network: nn.Module, spec: EncoderSpec, library: str, read: str, outputs: int) -> str:
    """`read` gives the state dict. With `outputs`, the network has a head of so many, and gives their logits."""
    steps = ["import torch", "from torch.nn import BatchNorm2d, Conv2d, Identity, Linear, ReLU, Sequential"]
    head = _code(getattr(network, "fc", nn.Identity()))
    if isinstance(network, Headed):
        steps += _body(spec)
        if not outputs:
            steps += [
                f"body.load_state_dict({read})",
                "body.eval()",
                "model = lambda images: features(images).flatten(1)",
            ]
        else:
            steps += [f"whole = torch.nn.ModuleDict(dict(body=body, fc={head}))", f"whole.load_state_dict({read})"]
            steps += ["whole.eval()", "model = lambda images: whole.fc(features(images).flatten(1))"]
        return "; ".join(steps)
    if spec.arch == "convnet":
        layers = f"features={_code(network.features)}, pool=torch.nn.AdaptiveAvgPool2d(1), flat=torch.nn.Flatten()"  # type: ignore[arg-type]
        steps += ["from collections import OrderedDict", f"model = Sequential(OrderedDict({layers}, fc={head}))"]
    elif library == "timm" or spec.arch in VIT_WIDTHS:
        steps += ["import timm", f"model = timm.create_model(**{timm_model(spec, outputs)!r})"]
    else:
        steps += ["import torchvision", f"model = torchvision.models.{spec.arch}()", f"model.fc = {head}"]
    steps += [f"model.{change}" for change in stem_changes(network, spec)]
    return "; ".join([*steps, f"model.load_state_dict({read})", "model.eval()"])


def _body(spec: EncoderSpec) -> list[str]:
    """Sets `body`, which takes the weights, and `features`, which runs it."""
    if spec.arch == CUSTOM:
        return ["features = body = YOUR_BACKBONE"]
    if spec.arch.startswith(TIMM):
        return ["import timm", f"features = body = timm.create_model(**{timm_model(spec)!r})"]
    channels = f", num_channels={spec.channels}" if spec.channels else ""
    return [
        "import inspect, transformers",
        f"config = transformers.AutoConfig.from_pretrained({spec.arch.removeprefix(HUGGING_FACE)!r}{channels})",
        "net = transformers.AutoModel.from_config(config).float()",
        "net = getattr(net, 'vision_model', net)",
        "hasattr(getattr(net, 'pooler', None), 'dense') and setattr(net, 'pooler', None)",
        "body = torch.nn.ModuleDict(dict(model=net))",
        "more = dict.fromkeys({'interpolate_pos_encoding'} & set(inspect.signature(net.forward).parameters), True)",
        "pooled = lambda out: out.pooler_output if 'pooler_output' in out else out.last_hidden_state[:, 0]",
        "features = lambda images: pooled(net(pixel_values=images, **more))",
    ]


def _code(layer: nn.Module) -> str:
    if isinstance(layer, nn.Sequential):
        return f"Sequential({', '.join(map(_code, layer))})"
    return repr(layer).replace(", bias=True)", ")") if isinstance(layer, nn.BatchNorm2d) else repr(layer)
