"""Track a ball in a noisy video with two models that are chained on the device.

Usage: video_pipeline.py [FRAMES]
"""

import asyncio
import sys

import numpy as np

import clsched

HEIGHT, WIDTH, RADIUS = 120, 160, 6


def denoiser():
    """From a camera's RGB bytes to a blurred map of how red each pixel is."""
    g = clsched.GraphBuilder("denoiser")
    frame = g.input("frame", (1, HEIGHT, WIDTH, 3), np.uint8)
    image = frame.cast(np.float32).transpose(0, 3, 1, 2) / 255
    redness = np.float32([1, -0.5, -0.5]).reshape(1, 3, 1, 1) * np.full((5, 5), 1 / 25, np.float32)
    g.output("redness", g.conv(image, redness, pads=2))
    return g.build()


def tracker():
    """From that map to the (row, column) of its peak."""
    g = clsched.GraphBuilder("tracker")
    weights = (g.input("redness", (1, 1, HEIGHT, WIDTH)).reshape(1, -1) * 40).softmax()
    g.output("centre", weights @ np.indices((HEIGHT, WIDTH), np.float32).reshape(2, -1).T)
    return g.build()


def ball_at(number):
    return HEIGHT / 2 + 40 * np.sin(number / 9), WIDTH / 2 + 60 * np.cos(number / 14)


def camera(frames):
    """Like a real one it blocks, and fills the same buffer again and again."""
    rng, buffer = np.random.default_rng(0), np.empty((1, HEIGHT, WIDTH, 3), np.uint8)
    rows, columns = np.indices((HEIGHT, WIDTH))
    for number in range(frames):
        row, column = ball_at(number)
        buffer[...] = rng.integers(256, size=buffer.shape)
        buffer[0, np.hypot(rows - row, columns - column) < RADIUS] = 255, 0, 0
        yield {"frame": buffer}


async def track(frames):
    """The ball's centre in each frame. One stream is the source of the next."""
    async with (
        clsched.Engine(denoiser()) as first,
        clsched.Engine(tracker()) as second,
        first.stream(camera(frames), keep_on_device=True) as maps,
        second.stream(maps) as results,
    ):
        return [outputs["centre"][0] async for outputs in results]


if __name__ == "__main__":
    centres = asyncio.run(track(int(sys.argv[1]) if len(sys.argv) > 1 else 60))
    for number, (row, column) in enumerate(centres):
        print(f"frame {number}: row {row:.1f}, column {column:.1f}")
