"""Writes sched/onnx/schemas.jsonl from the onnx package, and docs/operators.md from the code."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onnx import defs, helper

from clsched.onnx.older import BASE_OPSET
from clsched.onnx.schemas import NEWEST_OPSET

ROOT = Path(__file__).parent.parent
DOMAINS = ("", "ai.onnx.ml", "ai.onnx.preview", "ai.onnx.preview.training")


def schema_rows(newest: int = NEWEST_OPSET) -> Iterator[list[Any]]:
    """One row for each version of an operator, unless it only adds types to the one before."""
    last: list[Any] = []
    schemas = defs.get_all_schemas_with_history()
    for schema in sorted(schemas, key=lambda s: (s.domain, s.name, s.since_version)):
        if schema.domain not in DOMAINS or schema.since_version > newest:
            continue
        entries = dict(sorted(schema.attributes.items()))
        row = [
            f"{schema.domain}::{schema.name}".removeprefix("::"),
            schema.since_version,
            [n for n, formal in enumerate(schema.inputs) if _is_needed(formal, n, schema)],
            schema.max_input,
            schema.max_output,
            {name: entry.type.name.lower() for name, entry in entries.items()},
            {
                n: _plain(helper.get_attribute_value(e.default_value))
                for n, e in entries.items()
                if e.default_value.type
            },
            [name for name, entry in entries.items() if entry.required],
            bool(schema.all_function_opset_versions),
        ]
        if schema.since_version < BASE_OPSET or [row[0], *row[2:]] != last:
            yield row
        last = [row[0], *row[2:]]


def _is_needed(formal: Any, position: int, schema: Any) -> bool:
    return formal.option.name != "Optional" and position < schema.min_input


def _plain(item: Any) -> Any:
    if isinstance(item, list):
        return list(map(_plain, item))
    return item.decode() if isinstance(item, bytes) else item


if __name__ == "__main__":
    lines = (json.dumps(row, separators=(",", ":")) + "\n" for row in schema_rows())
    (ROOT / "sched/onnx/schemas.jsonl").write_text("".join(lines), "utf-8")
