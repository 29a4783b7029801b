"""Names, quantities and tables, for people to read."""

from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """Names come from files, and control characters in them would act on a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(number: int, noun: str) -> str:
    plural = "es" if noun.endswith("ch") else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e6, ("µs", "ms", "s"))


def size(nbytes: int) -> str:
    return _scaled(nbytes, ("B", "kB", "MB", "GB"))


def operations(flops: int) -> str:
    return _scaled(flops, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"))


def _scaled(value: float, units: Sequence[str]) -> str:
    while value >= 999.5 and len(units) > 1:
        value, units = value / 1000, units[1:]
    return f"{value:.3g} {units[0]}" if value < 999.5 else f"{value:,.0f} {units[0]}"


def tensor(name: str, dtype: object, shape: Iterable[object] | None) -> str:
    extents = ["..."] if shape is None else ["?" if dim is None else str(dim) for dim in shape]
    kind = "?" if str(dtype) == "object" else dtype
    return printable(f"{name}: {kind}[{', '.join(extents)}]")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with > has its column aligned right. Empty headings print no line."""
    from rich.console import Console
    from rich.table import Column, Table

    columns = [
        Column(h.lstrip(">"), justify="right" if h.startswith(">") else "left", overflow="fold")
        for h in headings
    ]
    table = Table(*columns, box=None, pad_edge=False, show_header=any(headings))
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    console = Console(markup=False, emoji=False, highlight=False)
    if console.is_terminal:
        console.print(table)
        return
    console.width = 10_000  # In a pipe, a row is a line.
    for line in console.render_lines(table, pad=False):
        print("".join(segment.text for segment in line).rstrip())
