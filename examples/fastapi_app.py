"""A FastAPI app with an endpoint of its own, and the standard protocol under /inference.

MODEL=classifier.onnx uvicorn examples.fastapi_app:app
curl --data-binary @photo.jpg localhost:8000/classify
"""

import asyncio
import io
import os

import numpy as np
from fastapi import FastAPI, HTTPException, Request
from PIL import Image, ImageOps

import clsched
from clsched.serve import Server

MAX_BYTES, MAX_PIXELS = 16 << 20, 50_000_000
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])

server = Server(os.environ["MODEL"], read_only=True)
app = FastAPI(lifespan=server.lifespan)
app.mount("/inference", server)


def prepared(photo: bytes) -> np.ndarray:
    """As ImageNet's classifiers take it."""
    try:
        image = Image.open(io.BytesIO(photo), formats=["JPEG", "PNG", "WEBP"])
        if image.width * image.height > MAX_PIXELS:
            raise HTTPException(413, f"the photo has more than {MAX_PIXELS:,} pixels")
        square = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (224, 224))
    except (OSError, Image.DecompressionBombError) as error:
        raise HTTPException(400, "the body is not a readable JPEG, PNG or WebP photo") from error
    return ((np.float32(square) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)[None]


@app.post("/classify")
async def classify(request: Request) -> list[dict[str, int | float]]:
    """The five best classes. Concurrent calls are batched, with the protocol's too."""
    photo = bytearray()
    async for part in request.stream():
        photo += part
        if len(photo) > MAX_BYTES:
            raise HTTPException(413, f"the photo has more than {MAX_BYTES:,} bytes")
    image = await asyncio.to_thread(prepared, photo)
    try:
        (scores,) = (await server.run({"image": image})).values()
    except clsched.Overloaded as error:
        raise HTTPException(429, str(error)) from error
    return [{"class": int(n), "score": float(scores[0, n])} for n in np.argsort(-scores[0])[:5]]
