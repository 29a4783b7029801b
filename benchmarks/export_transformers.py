"""Export models of several families, with seeded weights, with both of PyTorch's exporters.

Each model is written as NAME.dynamo.onnx and NAME.script.onnx, beside NAME.0.npz and NAME.1.npz:
inputs of two different shapes, which check_transformers.py runs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import export_models
import numpy as np
import torch
import torchvision
import transformers as hf
from torch import Tensor, nn


@dataclass
class Spec:
    """`call(model, **inputs)` gives the outputs. Axes that differ between the samples vary."""

    model: nn.Module
    samples: list[dict[str, Tensor]]
    call: Callable[..., Tensor | tuple[Tensor, ...]] = lambda model, **inputs: model(**inputs)[0]
    outputs: tuple[str, ...] = ("output",)
    alive: bool = False
    """Whether its weights were drawn so that every layer matters."""


class Exported(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.model, self.call, self.names = spec.model, spec.call, list(spec.samples[0])

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        return self.call(self.model, **dict(zip(self.names, inputs, strict=True)))


def images(*sizes: tuple[int, int]) -> list[dict[str, Tensor]]:
    return [{"pixel_values": torch.randn(batch, 3, size, size)} for batch, size in sizes]


def texts() -> list[dict[str, Tensor]]:
    """The last row of each batch is padded."""
    samples = []
    for batch, length in ((2, 19), (3, 40)):
        mask = torch.ones(batch, length, dtype=torch.long)
        mask[-1, -5:] = 0
        samples.append({"input_ids": torch.randint(1000, (batch, length)), "attention_mask": mask})
    return samples


def dinov2_small() -> Spec:
    config = hf.Dinov2Config(hidden_size=384, num_attention_heads=6, patch_size=14, image_size=518)
    return Spec(hf.Dinov2Model(config), images((2, 224), (3, 140)))


def swin_t() -> Spec:
    config = hf.SwinConfig(attn_implementation="eager")  # The dynamo exporter fails on "sdpa".
    return Spec(hf.SwinModel(config), images((2, 224), (1, 224)))


def llama() -> Spec:
    """A prompt and then one token, each on top of a key-value cache."""
    layers, heads, depth = 2, 2, 32
    config = hf.LlamaConfig(
        vocab_size=1000,
        hidden_size=256,
        intermediate_size=688,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=heads,
    )
    names = [f"{kind}_{layer}" for layer in range(layers) for kind in ("key", "value")]

    def sample(batch: int, length: int, past: int) -> dict[str, Tensor]:
        mask = torch.ones(batch, past + length, dtype=torch.long)
        mask[-1, :2] = 0
        return {
            "input_ids": torch.randint(1000, (batch, length)),
            "attention_mask": mask,
            **{f"past_{name}": torch.randn(batch, heads, past, depth) for name in names},
        }

    def call(model: nn.Module, input_ids: Tensor, attention_mask: Tensor, **past: Tensor) -> tuple:
        cache = hf.DynamicCache(config=config)
        for layer in range(layers):
            cache.update(past[f"past_key_{layer}"], past[f"past_value_{layer}"], layer)
        logits = model(input_ids, attention_mask, past_key_values=cache, use_cache=True).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    outputs = ("logits", *(f"present_{name}" for name in names))
    return Spec(hf.LlamaForCausalLM(config), [sample(3, 7, 5), sample(1, 1, 21)], call, outputs)


def wav2vec2_base() -> Spec:
    samples = [{"input_values": torch.randn(*shape)} for shape in ((2, 8000), (1, 16000))]
    return Spec(hf.Wav2Vec2Model(hf.Wav2Vec2Config()), samples)


def gpt2() -> Spec:
    config = hf.GPT2Config(vocab_size=1000, n_embd=128, n_layer=2, n_head=4, use_cache=False)
    return Spec(hf.GPT2LMHeadModel(config), texts())


def t5() -> Spec:
    config = hf.T5Config(
        vocab_size=1000, d_model=128, d_kv=32, d_ff=256, num_layers=2, num_heads=4, use_cache=False
    )
    config._attn_implementation = "eager"
    samples = texts()
    for sample, length in zip(samples, (6, 9), strict=True):
        sample["decoder_input_ids"] = torch.randint(1000, (len(sample["input_ids"]), length))
    return Spec(hf.T5Model(config), samples)


def whisper_encoder() -> Spec:
    config = hf.WhisperConfig(
        d_model=128, encoder_layers=2, encoder_attention_heads=2, max_source_positions=150
    )
    samples = [{"input_features": torch.randn(batch, 80, 300)} for batch in (2, 1)]
    return Spec(hf.models.whisper.modeling_whisper.WhisperEncoder(config), samples)


def vit() -> Spec:
    config = hf.ViTConfig(
        hidden_size=192, num_hidden_layers=2, num_attention_heads=3, intermediate_size=768
    )
    return Spec(hf.ViTModel(config), images((2, 224), (1, 224)))


def distilbert() -> Spec:
    config = hf.DistilBertConfig(vocab_size=1000, dim=128, n_layers=2, n_heads=4, hidden_dim=512)
    return Spec(hf.DistilBertModel(config), texts())


def deeplabv3() -> Spec:
    model = torchvision.models.get_model("deeplabv3_resnet50", weights=None, weights_backbone=None)
    samples = [{"image": export_models.images(n, 3, size)} for n, size in ((2, 128), (1, 161))]
    export_models.randomise(model, export_models.images(4, 3, 128))
    return Spec(model, samples, lambda model, image: model(image)["out"], alive=True)


def ssdlite() -> Spec:
    """With its post-processing: decoding, a threshold, and NonMaxSuppression for each class."""
    model = torchvision.models.get_model(
        "ssdlite320_mobilenet_v3_large", weights_backbone=None, num_classes=5, score_thresh=0.5
    )
    export_models.randomise(model, export_models.images(4, 3, 320))
    samples = [{"image": export_models.images(1, 3, 320)[0]} for _ in range(2)]
    outputs = ("boxes", "scores", "labels")

    def call(model: nn.Module, image: Tensor) -> tuple:
        return tuple(map(model([image])[0].get, outputs))

    return Spec(model, samples, call, outputs, alive=True)


def lstm() -> Spec:
    model = nn.LSTM(48, 96, num_layers=2, bidirectional=True, batch_first=True)
    samples = [{"features": torch.randn(*shape, 48)} for shape in ((2, 17), (3, 40))]

    def call(model: nn.Module, features: Tensor) -> tuple:
        sequence, (hidden, cell) = model(features)
        return sequence, hidden, cell

    return Spec(model, samples, call, ("sequence", "hidden", "cell"))


MODELS = {
    make.__name__: make
    for make in (
        llama,
        gpt2,
        t5,
        whisper_encoder,
        vit,
        distilbert,
        dinov2_small,
        swin_t,
        wav2vec2_base,
        deeplabv3,
        ssdlite,
        lstm,
    )
}


@torch.no_grad()
def enliven(model: nn.Module) -> None:
    """At their initial values, biases and norms do nothing and attention is almost uniform."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.1 * torch.randn_like(parameter)
        elif parameter.ndim == 2 and parameter.std() < 0.025:
            parameter.normal_(std=0.05)


def export(spec: Spec, path: Path, *, dynamo: bool) -> None:
    first, second = spec.samples
    varying = {
        name: {
            axis: f"{name}_{axis}" if axis else "batch"
            for axis, extent in enumerate(tensor.shape)
            if extent != second[name].shape[axis]
        }
        for name, tensor in first.items()
    }
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in varying.values())
    torch.onnx.export(
        Exported(spec).eval(),
        tuple(first.values()),
        path,
        input_names=list(first),
        output_names=list(spec.outputs),
        dynamo=dynamo,
        external_data=False,
        verbose=False,
        # Opset 14 has no LayerNormalization and no Gelu, so they come spelled out.
        **{"dynamic_shapes": (shapes,)}
        if dynamo
        else {"dynamic_axes": varying, "opset_version": 14},
    )


def main() -> None:
    folder, names = export_models.chosen(MODELS, __doc__)
    for name in names:
        torch.manual_seed(0)
        spec = MODELS[name]()
        if not spec.alive:
            enliven(spec.model)
        for number, sample in enumerate(spec.samples):
            np.savez(folder / f"{name}.{number}.npz", **sample)
        for exporter in ("dynamo", "script"):
            path = folder / f"{name}.{exporter}.onnx"
            try:
                export(spec, path, dynamo=exporter == "dynamo")
                print(f"{path}: {path.stat().st_size / 1e6:.1f} MB", flush=True)
            except RuntimeError as error:
                print(f"{path}: PyTorch cannot export it: {str(error).splitlines()[0]}", flush=True)


if __name__ == "__main__":
    main()
