"""Find the lines of a text file that are nearest in meaning to a query, with all-MiniLM-L6-v2.

It needs `pip install huggingface-hub "tokenizers<1"`. The model, 90 MB, comes from huggingface.co
on the first run. It was trained on English.
"""

import argparse
import asyncio
import re
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from tokenizers import Tokenizer

import clsched

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
WINDOW, OVERLAP = 256, 32
"""In tokens. A longer line is read in windows, and scores as its best one."""
BATCH = 32
CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f]")
"""A terminal would obey these."""


def read_lines(path, encoding):
    """The lines that are not blank, by their numbers."""
    advice = "name its encoding, as in --encoding utf-16 or --encoding cp1252"
    try:
        text = path.read_text(encoding)
    except UnicodeError:
        sys.exit(f"{path} is not {encoding} text: {advice}")
    except (OSError, LookupError) as error:
        sys.exit(f"Cannot read {path}: {error}")
    if "\0" in text:
        sys.exit(f"{path} has NUL characters. If it is text, {advice}")
    lines = (" ".join(line.split()) for line in text.removeprefix("\ufeff").split("\n"))
    return {number: line for number, line in enumerate(lines, 1) if line}


def batches(windows):
    for start in range(0, len(windows), BATCH):
        group = windows[start : start + BATCH]
        ids = np.zeros((len(group), max(map(len, group))), np.int64)
        mask = np.zeros_like(ids)
        for row, window in enumerate(group):
            ids[row, : len(window)], mask[row, : len(window)] = window, 1
        yield {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


async def embed(engine, windows):
    """Each window's mean token, as a unit vector. Neighbours should be of similar length."""
    sums = []
    async with engine.stream(batches(windows)) as results:
        async for outputs in results:
            for tokens in outputs["last_hidden_state"]:
                sums.append(tokens[: len(windows[len(sums)])].sum(0))
    return np.array(sums) / np.linalg.norm(sums, axis=1, keepdims=True)


async def similarities(model, tokenizer, texts, queries):
    """The cosine between each query and each text."""
    tokenizer.no_padding()
    tokenizer.enable_truncation(WINDOW, stride=OVERLAP)
    parts = [
        (number, window.ids)
        for number, tokens in enumerate(tokenizer.encode_batch(texts))
        for window in (tokens, *tokens.overflowing)
    ]
    owners, windows = zip(*sorted(parts, key=lambda part: len(part[1])), strict=True)
    async with clsched.Engine(model) as engine:
        passages = await embed(engine, windows)
        wanted = await embed(engine, [tokens.ids for tokens in tokenizer.encode_batch(queries)])
    best = np.full((len(texts), len(queries)), -1, np.float32)
    np.maximum.at(best, list(owners), passages @ wanted.T)
    return best.T


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="with a passage on each line")
    parser.add_argument("queries", nargs="+", metavar="query")
    parser.add_argument("--top", type=int, default=3, help="lines for each query; default: 3")
    parser.add_argument("--encoding", default="utf-8", help="of the file; default: utf-8")
    options = parser.parse_args()
    if options.top < 1:
        parser.error("--top must be at least 1")
    if not (lines := read_lines(options.file, options.encoding)):
        sys.exit(f"{options.file} has no text")
    try:
        model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
        tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        table = asyncio.run(similarities(model, tokenizer, [*lines.values()], options.queries))
    except (LocalEntryNotFoundError, clsched.Error) as error:
        sys.exit(f"Cannot run {REPOSITORY}: {error}")
    numbers = list(lines)
    sys.stdout.reconfigure(errors="backslashreplace")
    for query, scores in zip(options.queries, table, strict=True):
        print(query)
        for row in np.argsort(-scores, kind="stable")[: options.top]:
            line = CONTROLS.sub("?", lines[numbers[row]])
            print(f"{scores[row]:6.2f}  {numbers[row]}: {line}")


if __name__ == "__main__":
    main()
