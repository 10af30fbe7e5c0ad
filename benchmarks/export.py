"""Export one model of the suite from PyTorch: `python export.py NAME OUT.onnx`.

This runs in an environment of its own, which has PyTorch and does not have onnxkiln.
"""

import sys
from collections.abc import Callable
from functools import partial

import torch
import transformers
from torch.export import Dim

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = {0: Dim("batch")}
TOKENS = BATCH | {1: Dim("length")}


class Traced(torch.nn.Module):
    """A model behind a function of plain tensors."""

    def __init__(self, model: torch.nn.Module, call: Callable) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *tensors: torch.Tensor):
        return self.call(self.model, *tensors)


def export(model, call, inputs: dict, outputs: list[str], path: str) -> None:
    """`inputs` maps each name to an example and its free axes. Examples avoid sizes 0 and 1."""
    examples, axes = zip(*inputs.values(), strict=True)
    torch.onnx.export(
        Traced(model, call).eval(),
        examples,
        path,
        dynamo=True,
        dynamic_shapes=(axes,),
        input_names=list(inputs),
        output_names=outputs,
        verbose=False,
    )


def classifier(repository: str, path: str) -> None:
    model = transformers.AutoModelForImageClassification.from_pretrained(repository)
    inputs = {"pixel_values": (torch.randn(2, 3, 224, 224), BATCH)}
    export(model, lambda model, pixels: model(pixels).logits, inputs, ["logits"], path)


def untrained_classifier(config: transformers.PreTrainedConfig, size: int, path: str) -> None:
    """With random weights. One batch sets the BatchNorms' statistics, or the activations vanish."""
    torch.manual_seed(0)
    model = transformers.AutoModelForImageClassification.from_config(config).train()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            torch.nn.init.ones_(layer.weight)
    with torch.no_grad():
        model(torch.randn(4, 3, size, size))
    inputs = {"pixel_values": (torch.randn(2, 3, size, size), BATCH)}
    export(model, lambda model, pixels: model(pixels).logits, inputs, ["logits"], path)


def swin(path: str) -> None:
    """Swin-T with random weights. Only PyTorch's older exporter, which traces, takes it."""
    torch.manual_seed(0)
    config = transformers.SwinConfig(num_labels=1000)
    model = transformers.AutoModelForImageClassification.from_config(config)
    torch.onnx.export(
        Traced(model, lambda model, pixels: model(pixels).logits).eval(),
        (torch.randn(2, 3, 224, 224),),
        path,
        dynamo=False,
        opset_version=17,
        dynamic_axes={"pixel_values": {0: "batch"}},
        input_names=["pixel_values"],
        output_names=["logits"],
    )


def modernbert(path: str) -> None:
    """The base model with random weights. Two layers of three see only 128 neighbours."""
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.ModernBertConfig())
    inputs = {
        "input_ids": (torch.randint(1000, (2, 200)), TOKENS),
        "attention_mask": (torch.ones(2, 200, dtype=torch.int64), TOKENS),
    }
    export(model, lambda model, *given: model(*given).last_hidden_state, inputs, ["hidden"], path)


def text_encoder(repository: str, path: str) -> None:
    model = transformers.AutoModel.from_pretrained(repository)
    inputs = {
        "input_ids": (torch.randint(1000, (2, 20)), TOKENS),
        "attention_mask": (torch.ones(2, 20, dtype=torch.int64), TOKENS),
    }
    export(model, lambda model, *given: model(*given).last_hidden_state, inputs, ["hidden"], path)


def image_encoder(repository: str, path: str) -> None:
    model = transformers.AutoModel.from_pretrained(repository)
    inputs = {"pixel_values": (torch.randn(2, 3, 224, 224), BATCH)}
    export(model, lambda model, pixels: model(pixels).last_hidden_state, inputs, ["hidden"], path)


def whisper_encoder(path: str) -> None:
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    inputs = {"input_features": (torch.randn(2, 80, 3000), BATCH)}
    export(model, lambda model, mel: model(mel).last_hidden_state, inputs, ["hidden"], path)


def smollm2(path: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    inputs = {"input_ids": (torch.randint(1000, (2, 8)), TOKENS)}
    export(model, lambda model, ids: model(ids, use_cache=False).logits, inputs, ["logits"], path)


def smollm2_with_cache(path: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    config = model.config

    def step(model, ids, mask, positions, *past):
        cache = transformers.DynamicCache(config=config)
        for layer, keys, values in zip(cache.layers, past[::2], past[1::2], strict=True):
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        result = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return result.logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))

    slots = [f"{n}.{part}" for n in range(config.num_hidden_layers) for part in ("key", "value")]
    past_shape = (2, config.num_key_value_heads, 5, config.head_dim)
    past_axes = BATCH | {2: Dim("past_length")}
    inputs = {
        "input_ids": (torch.randint(1000, (2, 4)), TOKENS),
        "attention_mask": (torch.ones(2, 9, dtype=torch.int64), BATCH | {1: Dim("total_length")}),
        "position_ids": (torch.arange(5, 9).repeat(2, 1), TOKENS),
    } | {f"past_key_values.{slot}": (torch.randn(past_shape), past_axes) for slot in slots}
    export(model, step, inputs, ["logits", *(f"present.{slot}" for slot in slots)], path)


EFFICIENTNET_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}

EXPORTS = {
    "resnet18": lambda path: untrained_classifier(
        transformers.ResNetConfig(
            layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
        ),
        224,
        path,
    ),
    "mobilenet": partial(
        untrained_classifier, transformers.MobileNetV2Config(num_labels=1000), 224
    ),
    "efficientnet": partial(
        untrained_classifier,
        transformers.EfficientNetConfig(image_size=224, num_labels=1000, **EFFICIENTNET_B0),
        224,
    ),
    "mobilevit": partial(untrained_classifier, transformers.MobileViTConfig(num_labels=1000), 256),
    "convnext": partial(untrained_classifier, transformers.ConvNextConfig(num_labels=1000), 224),
    "swin": swin,
    "modernbert": modernbert,
    "resnet50": lambda path: classifier("microsoft/resnet-50", path),
    "vit": lambda path: classifier("google/vit-base-patch16-224", path),
    "mpnet": partial(text_encoder, "sentence-transformers/all-mpnet-base-v2"),
    "dinov2": partial(image_encoder, "facebook/dinov2-small"),
    "whisper": whisper_encoder,
    "smollm2": smollm2,
    "smollm2-kv": smollm2_with_cache,
}

if __name__ == "__main__":
    EXPORTS[sys.argv[1]](sys.argv[2])
