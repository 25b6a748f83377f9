"""For each export, one line of Python that rebuilds the network without this package. It sets `model` from `FILE`."""

from typing import Any

from torch import nn

from moco.config.options import CUSTOM, VIT_WIDTHS, InputOptions
from moco.models.backbones import TIMM, Architecture, Headed
from moco.models.transformers import HUGGING_FACE

RESNETS = ("resnet", "resnext", "wide_resnet")


def timm_model(options: InputOptions, outputs: int = 0) -> dict[str, Any] | None:
    """The arguments of timm.create_model. timm's RegNets have other keys, and it has no ShuffleNet."""
    arguments: dict[str, Any] = {"num_classes": outputs} | ({"in_chans": options.channels} if options.channels else {})
    if options.arch in VIT_WIDTHS:
        architecture, name = Architecture.of(options), f"{options.arch.replace('_conv', '')}_patch16_224"
        arguments |= {"num_heads": architecture.heads, "img_size": options.image_size, "patch_size": architecture.patch}
        return {"model_name": name, **arguments} | ({"depth": 11} if "_conv" in options.arch else {})
    if options.arch.startswith((*RESNETS, TIMM)):
        return {"model_name": options.arch.removeprefix(TIMM), **arguments}
    return None


def is_torchvisions(arch: str) -> bool:
    return arch.startswith((*RESNETS, "regnet", "shufflenet"))


def stem_changes(network: Any, options: InputOptions) -> list[str]:
    """Assignments that make the library's network ours, without the `model.` before each."""
    if "_conv" in options.arch and options.arch in VIT_WIDTHS:
        return [f"patch_embed.proj = {_code(network.patch_embed['proj'])}"]
    if not is_torchvisions(options.arch) or (options.stem != "small" and (options.channels or 3) == 3):
        return []
    first = (
        "conv1" if options.arch.startswith(RESNETS) else "stem.0" if options.arch.startswith("regnet") else "conv1.0"
    )
    changes = [f"{first.replace('.0', '[0]')} = {_code(network.get_submodule(first))}"]
    return changes + (["maxpool = Identity()"] if options.stem == "small" and hasattr(network, "maxpool") else [])


def load_line(network: nn.Module, options: InputOptions, library: str, read: str, outputs: int) -> str:
    """`read` gives the state dict. With `outputs`, the network has a head of so many, and gives their logits."""
    steps = ["import torch", "from torch.nn import BatchNorm2d, Conv2d, Identity, Linear, ReLU, Sequential"]
    head = _code(getattr(network, "fc", nn.Identity()))
    if isinstance(network, Headed):
        steps += _body(options)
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
    if options.arch == "convnet":
        layers = f"features={_code(network.features)}, pool=torch.nn.AdaptiveAvgPool2d(1), flat=torch.nn.Flatten()"  # type: ignore[arg-type]
        steps += ["from collections import OrderedDict", f"model = Sequential(OrderedDict({layers}, fc={head}))"]
    elif library == "timm" or options.arch in VIT_WIDTHS:
        steps += ["import timm", f"model = timm.create_model(**{timm_model(options, outputs)!r})"]
    else:
        steps += ["import torchvision", f"model = torchvision.models.{options.arch}()", f"model.fc = {head}"]
    steps += [f"model.{change}" for change in stem_changes(network, options)]
    return "; ".join([*steps, f"model.load_state_dict({read})", "model.eval()"])


def _body(options: InputOptions) -> list[str]:
    """Sets `body`, which takes the weights, and `features`, which runs it."""
    if options.arch == CUSTOM:
        return ["features = body = YOUR_BACKBONE"]
    if options.arch.startswith(TIMM):
        return ["import timm", f"features = body = timm.create_model(**{timm_model(options)!r})"]
    channels = f", num_channels={options.channels}" if options.channels else ""
    return [
        "import inspect, transformers",
        f"config = transformers.AutoConfig.from_pretrained({options.arch.removeprefix(HUGGING_FACE)!r}{channels})",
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
