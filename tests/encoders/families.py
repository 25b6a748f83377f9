"""Tiny models of many families, saved as their libraries save them. Nothing is downloaded."""

# ruff: noqa: C408, E501 - a table, with a row for each family

import timm
import torch
import transformers
from timm.models import save_for_hf

VIT = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=48, image_size=64)
VIT |= dict(patch_size=8, initializer_range=0.1)
TEXT = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16, vocab_size=50)
STAGES = dict(hidden_sizes=[8, 16, 24, 32], depths=[1, 1, 1, 1])
SQUARE, SHORTER = {"height": 64, "width": 64}, {"shortest_edge": 64}
CROPPED = dict(size={"shortest_edge": 73}, crop_size=SQUARE)
SQUASHED_AND_CROPPED = dict(size={"height": 73, "width": 73}, crop_size=SQUARE, do_center_crop=True)


def pooled(output):
    return output.pooler_output.flatten(1)


def class_token(output):
    return output.last_hidden_state[:, 0]


def mean_token(output):
    return output.last_hidden_state.mean(1)


def mean_of_map(output):
    return output.last_hidden_state.mean((2, 3))


# fmt: off
HUGGING_FACE = {  # the config, the processor with its settings, and what the makers take as features
    "vit": (VIT, "ViT", dict(size=SQUARE), class_token),
    "deit": (VIT, "DeiT", SQUASHED_AND_CROPPED, class_token),
    "beit": (VIT | dict(use_relative_position_bias=True), "Beit", SQUASHED_AND_CROPPED, pooled),
    "vit_mae": (VIT, "ViT", dict(size=SQUARE), class_token),
    "ijepa": (VIT, "ViT", dict(size=SQUARE), mean_token),
    "dinov2": (VIT, "Bit", CROPPED, pooled),
    "dinov2_with_registers": (VIT | dict(use_swiglu_ffn=True), "Bit", CROPPED, pooled),
    "dinov3_vit": (VIT | dict(num_register_tokens=4), "DINOv3ViT", dict(size=SQUARE), pooled),
    "clip": (dict(vision_config=VIT, text_config=TEXT), "CLIP", dict(size=SHORTER, crop_size=SQUARE), pooled),
    "siglip": (dict(vision_config=VIT, text_config=TEXT), "Siglip", dict(size=SQUARE), pooled),
    "swin": (dict(embed_dim=8, depths=[1, 1, 1], num_heads=[1, 2, 2], window_size=2, image_size=64), "ViT", dict(size=SQUARE, resample=3), pooled),
    "resnet": (STAGES | dict(embedding_size=8), "ConvNext", dict(size=SHORTER, crop_pct=0.875), pooled),
    "convnext": (STAGES, "ConvNext", dict(size=SHORTER, crop_pct=0.875), pooled),
    "segformer": (STAGES | dict(num_attention_heads=[1, 1, 2, 2], sr_ratios=[2, 2, 1, 1]), "Segformer", dict(size=SQUARE), mean_of_map),
    "cvt": (dict(embed_dim=[8, 16, 24], num_heads=[1, 2, 2], depth=[1, 2, 3]), "ConvNext", dict(size=SHORTER), lambda output: output.cls_token_value[:, 0]),
    "poolformer": (STAGES, "PoolFormer", dict(size=SHORTER, crop_size=SQUARE), mean_of_map),
    "efficientnet": (dict(width_coefficient=0.25, depth_coefficient=0.25, hidden_dim=320), "EfficientNet", dict(size=SQUARE, resample=0), pooled),
    "mobilevit": (dict(hidden_sizes=[8, 8, 8], neck_hidden_sizes=[8, 8, 8, 8, 8, 8, 16], image_size=64), "MobileViT", CROPPED, pooled),
    "mobilenet_v2": (dict(depth_multiplier=0.25), "MobileNetV2", CROPPED, pooled),
}
TIMM = {  # the arguments that make each small
    "resnet18": {},
    "vit_tiny_patch16_224": dict(depth=2),
    "vit_small_patch14_reg4_dinov2": dict(depth=2, img_size=70),
    "deit_tiny_distilled_patch16_224": dict(depth=2),
    "vit_small_patch16_dinov3": dict(depth=2),
    "swin_tiny_patch4_window7_224": dict(depths=[1, 1, 1, 1], embed_dim=24),
    "cait_xxs24_224": dict(depth=2, init_values=1.0),
    "convnext_atto": {},
    "mobilenetv3_small_050": {},
    "test_efficientnet": {},
    "regnetx_002": {},
}
# fmt: on


@torch.no_grad()
def settle(model):
    """With BatchNorm's statistics at their start, a deep network's output would vanish."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
            layer.weight.fill_(1)
    model.train()(torch.randn(16, 3, 64, 64))


def save_hugging_face(family, folder, **changes):
    """Returns the model, as its library loads it to see whole images, and its processor."""
    config, name, settings, _ = HUGGING_FACE[family]
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **config | changes))
    settle(getattr(model, "vision_model", model))
    model.save_pretrained(folder)
    getattr(transformers, f"{name}ImageProcessor")(**settings).save_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder, **({"mask_ratio": 0.0} if family == "vit_mae" else {}))
    return getattr(model, "vision_model", model), transformers.AutoImageProcessor.from_pretrained(folder)


def save_timm(family, folder):
    """Returns the model, as timm loads it, and its transform."""
    torch.manual_seed(0)
    model = timm.create_model(family, num_classes=0, **TIMM[family])
    if size := TIMM[family].get("img_size"):
        model.pretrained_cfg = model.pretrained_cfg | {"input_size": (3, size, size)}
    save_for_hf(model, folder, model_args=TIMM[family], safe_serialization=True)
    model = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()
    return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model))
