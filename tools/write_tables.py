"""Writes sched/onnx/schemas.jsonl from the onnx package, and docs/operators.md from the code."""

import json
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onnx import defs, helper

from clsched.onnx.importer import is_supported
from clsched.onnx.older import ANTICIPATED, BASE_OPSET, current_form
from clsched.onnx.schemas import NEWEST_OPSET, all_schemas
from clsched.ops.converter import BUILDERS, CONVERTERS, OnnxNode, import_converters

ROOT = Path(__file__).parent.parent
SCHEMAS, OPERATORS = ROOT / "sched/onnx/schemas.jsonl", ROOT / "docs/operators.md"
MARK = "<!-- tools/write_tables.py writes the rest of this page. -->"
DOMAINS = ("", "ai.onnx.ml", "ai.onnx.preview", "ai.onnx.preview.training")


def schema_rows() -> Iterator[list[Any]]:
    """One row for each version of an operator, unless it only adds types to the one before."""
    last: list[Any] = []
    schemas = defs.get_all_schemas_with_history()
    for schema in sorted(schemas, key=lambda s: (s.domain, s.name, s.since_version)):
        if schema.domain not in DOMAINS or schema.since_version > NEWEST_OPSET:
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


def operator_tables() -> str:
    import_converters()
    rows, refused = ["| Operator | From opset | Runs as |", "|---|---|---|"], []
    for name, schemas in all_schemas().items():
        if not is_supported(name):
            refused += [name] * ("::" not in name)
            continue
        way = "a converter" if name in CONVERTERS or name in BUILDERS else "ONNX's function body"
        rows.append(f"| {name} | {_first_opset(name, schemas[0].since)} | {way} |")
    extra = sorted(name for name in (*CONVERTERS, *BUILDERS) if name not in all_schemas())
    paragraphs = (
        f"Not supported: {', '.join(refused)}, and ONNX's other domains, such as ai.onnx.ml.",
        f"Of ONNX Runtime's own operators, these run: {', '.join(extra)}.",
    )
    return "\n\n".join(["\n".join(rows), *(textwrap.fill(text, 100) for text in paragraphs)])


def _first_opset(name: str, since: int) -> int:
    if name in ANTICIPATED:
        return 1
    older = (n for n in range(since, BASE_OPSET) if current_form(OnnxNode(name, n, {})))
    return next(older, max(since, BASE_OPSET))


def operators_page() -> str:
    """The page as it is, with fresh tables."""
    prose, mark, _ = OPERATORS.read_text("utf-8").partition(MARK)
    return f"{prose}{mark}\n\n{operator_tables()}\n"


def schema_lines() -> str:
    return "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in schema_rows())


if __name__ == "__main__":
    SCHEMAS.write_text(schema_lines(), "utf-8")
    OPERATORS.write_text(operators_page(), "utf-8")
