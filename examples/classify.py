"""Classify photographs with microsoft/resnet-50, built from its safetensors with GraphBuilder.

Usage: classify.py [PHOTOGRAPH...]

The weights, 100 MB, come from huggingface.co on the first run.
"""

import asyncio
import json
import sys
from importlib.metadata import files
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import clsched

REPOSITORY = "microsoft/resnet-50"
CAT = next(file for file in files("scikit-image") if file.name == "chelsea.png").locate()
CREDIT = "Chelsea the cat, by Stefan van der Walt (CC0), from scikit-image"
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def resnet(weights, depths):
    """From normalised images to the probability of each class."""
    g = clsched.GraphBuilder("resnet")

    def conv(x, name, strides=1):
        kernel = weights[f"{name}.convolution.weight"]
        x = g.conv(x, kernel, strides=strides, pads=kernel.shape[-1] // 2)
        statistics = ("weight", "bias", "running_mean", "running_var")
        return g.batch_norm(x, *(weights[f"{name}.normalization.{s}"] for s in statistics))

    def bottleneck(x, name, strides):
        y = conv(x, f"{name}.layer.0").relu()
        y = conv(y, f"{name}.layer.1", strides).relu()
        y = conv(y, f"{name}.layer.2")
        if f"{name}.shortcut.convolution.weight" in weights:
            x = conv(x, f"{name}.shortcut", strides)
        return (x + y).relu()

    x = g.input("image", ("batch", 3, 224, 224))
    x = conv(x, "resnet.embedder.embedder", strides=2).relu()
    x = g.pool(x, "max", 3, strides=2, pads=1)
    for stage, depth in enumerate(depths):
        for layer in range(depth):
            name = f"resnet.encoder.stages.{stage}.layers.{layer}"
            x = bottleneck(x, name, strides=2 if stage > 0 and layer == 0 else 1)
    features = g.pool(x, "average").flatten()
    logits = features @ weights["classifier.1.weight"].T + weights["classifier.1.bias"]
    g.output("probabilities", logits.softmax())
    return g.build()


def prepared(path):
    """The middle of the photograph, as the model was trained to see it."""
    with Image.open(path) as photograph:
        upright = ImageOps.exif_transpose(photograph).convert("RGB")
    square = ImageOps.fit(upright, (256, 256), Image.Resampling.BICUBIC)
    pixels = np.asarray(ImageOps.crop(square, 16), np.float32) / 255
    return ((pixels - MEAN) / DEVIATION).transpose(2, 0, 1)


async def classify(graph, images):
    async with clsched.Engine(graph) as engine:
        outputs = await engine.run({"image": images})
    return outputs["probabilities"]


def main(paths):
    try:
        images = np.stack([prepared(path) for path in paths or [CAT]])
    except OSError as error:
        sys.exit(f"Cannot read the photograph: {error}")
    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())
    graph = resnet(load_file(hf_hub_download(REPOSITORY, "model.safetensors")), config["depths"])
    for title, scores in zip(paths or [CREDIT], asyncio.run(classify(graph, images)), strict=True):
        print(title)
        for label in scores.argsort()[::-1][:5]:
            print(f"{scores[label]:7.1%}  {config['id2label'][str(label)]}")


if __name__ == "__main__":
    main(sys.argv[1:])
