"""The benchmark's records as Markdown tables."""

import statistics
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

type Record = dict[str, Any]

_TABLES = {
    "ms": ("Median ms, NumPy in to NumPy out", "{:.3f}"),
    "serial_ms": ("The same, with inputs copied to pinned memory by NumPy on one thread", "{:.3f}"),
    "device_ms": ("Median ms on the device alone", "{:.3f}"),
    "error": ("Relative L2 error against ONNX Runtime", "{:.1e}"),
    "peak_mb": ("Peak host memory of the process in MB, tuning included", "{:.0f}"),
    "cold_s": ("Seconds to the first result, after imports, with empty caches", "{:.2f}"),
    "warm_s": ("The same with warm caches", "{:.2f}"),
    "cold_peak_mb": ("Peak host memory in MB until then, with empty caches", "{:.0f}"),
    "warm_peak_mb": ("The same with warm caches", "{:.0f}"),
}


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*header, box=box.MARKDOWN)
    for column in table.columns[1:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*row)
    console = Console(width=240, markup=False, highlight=False)
    with console.capture() as capture:
        console.print(table)
    print(title, capture.get().strip(), "", sep="\n")


def print_report(records: Sequence[Record]) -> None:
    rows = dict.fromkeys((record["model"], record["batch"]) for record in records)
    found = {(record["model"], record["batch"], record["engine"]): record for record in records}
    for key, (title, style) in _TABLES.items():
        engines = list(dict.fromkeys(r["engine"] for r in records if key in r))
        if not engines:
            continue
        lines = [
            [model, str(batch), *(_text(found[model, batch, e], key, style) for e in engines)]
            for model, batch in rows
        ]
        if key.endswith("ms"):
            lines += _means(records, engines, key, style)
        print_table(title, ["model", "batch", *engines], lines)
    for engine, device in dict.fromkeys((r["engine"], r["on"]) for r in records if "on" in r):
        print(f"{engine} ran on {device}")
    for r in records:
        if r["failure"]:
            print(f"{r['engine']} failed on {r['model']} at batch {r['batch']}: {r['failure']}")


def _text(record: Record, key: str, style: str) -> str:
    if record["failure"] or key not in record:
        return "failed" if record["failure"] else "-"
    return style.format(record[key]) + (" WRONG" if record["wrong"] else "")


def _means(
    records: Sequence[Record], engines: Sequence[str], key: str, style: str
) -> list[list[str]]:
    """Geometric means at each batch size, for the engines that ran every model rightly."""

    def mean(batch: int, engine: str) -> str:
        column = [r for r in records if (r["batch"], r["engine"]) == (batch, engine)]
        if any(r["failure"] or r["wrong"] or key not in r for r in column):
            return "-"
        return style.format(statistics.geometric_mean(r[key] for r in column))

    if len({record["model"] for record in records}) < 2:
        return []
    batches = dict.fromkeys(record["batch"] for record in records)
    return [["geometric mean", str(b), *(mean(b, e) for e in engines)] for b in batches]
