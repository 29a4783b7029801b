"""Draws the measured steps of one request as an SVG, with a row for each queue."""

import math
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from clsched import Span
from clsched.cli import text

_WIDTH, _LEFT, _RIGHT, _TOP = 920, 96, 24, 66
_ROW, _BAR, _LETTER = 28, 20, 6.4
_QUEUES = ("host", "upload", "compute", "download")
_KINDS = {"host": "host step", "upload": "upload", "launch": "kernel", "download": "download"}

# The picture has its own background, since a page's theme need not be the system's.
_STYLE = """
text { font: 12px sans-serif; fill: #1f2328 }
.title { font-size: 15px; font-weight: bold }
.faint { fill: #59636e }
.inside { font-size: 11px; fill: #fff; pointer-events: none }
.card { fill: #fff; stroke: #d1d9e0 }
.grid { stroke: #e4e8ec }
.wait { stroke: #59636e; stroke-width: 0.8; opacity: 0.7 }
.launch { fill: #2166b5 } .upload { fill: #1a7f5a }
.download { fill: #8a4bb8 } .host { fill: #b85c00 }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .faint { fill: #9198a1 } .card { fill: #151b23; stroke: #3d444d }
  .grid { stroke: #2a313c } .wait { stroke: #b7bdc8 } .launch { fill: #2f74d0 }
}
"""


def length(spans: Sequence[Span]) -> float:
    return max(s.end for s in spans) - min(s.start for s in spans) if spans else 0.0


def draw(spans: Sequence[Span], title: str, subtitle: str) -> bytes:
    origin, seconds = min((span.start for span in spans), default=0), length(spans) or 1e-6
    names, rows = _rows(spans)
    bottom = _TOP + _ROW * len(names)
    height = bottom + 58

    def x_of(time: float) -> float:
        return _LEFT + (time - origin) / seconds * (_WIDTH - _LEFT - _RIGHT)

    def y_of(row: int) -> float:
        return _TOP + _ROW * (row + 0.5)

    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {_WIDTH} {height}")
    svg.attrib |= {"width": str(_WIDTH), "height": str(height), "role": "img"}
    SubElement(svg, "style").text = _STYLE
    _add(svg, "rect", "card", x=0.5, y=0.5, width=_WIDTH - 1, height=height - 1, rx=6)
    _add(svg, "text", "title", _cut(title, 95), x=16, y=28)
    measured = f"One request, {text.duration(length(spans))} while profiled"
    _add(svg, "text", "faint", _cut(f"{measured}. {subtitle}", 135), x=16, y=47)
    for tick in _ticks(seconds):
        x, label = x_of(origin + tick), text.duration(tick) if tick else "0"
        _add(svg, "line", "grid", x1=x, x2=x, y1=_TOP - 4, y2=bottom + 4)
        _add(svg, "text", "faint", label, x=x, y=bottom + 18, text_anchor="middle")
    for row, name in enumerate(names):
        _add(svg, "text", "queue", name, x=_LEFT - 10, y=y_of(row) + 4, text_anchor="end")

    ends: dict[int, tuple[float, float]] = {}  # Step numbers start again in each plan of a request.
    for span, row in zip(spans, rows, strict=True):
        if span.waits:
            x, y = max(ends[step] for step in span.waits)
            _add(svg, "line", "wait", x1=x, y1=y, x2=x_of(span.start), y2=y_of(row))
        ends[span.step] = x_of(span.end), y_of(row)
    for span, row in zip(spans, rows, strict=True):
        _bar(svg, span, x_of(span.start), x_of(span.end), y_of(row))
    _legend(svg, spans, bottom + 42)
    indent(svg, "")
    document: bytes = tostring(svg, "utf-8")
    return document + b"\n"


def _rows(spans: Sequence[Span]) -> tuple[list[str], list[int]]:
    """The rows' names, and each span's row. Host steps and uploads may overlap, and need more."""
    ends: dict[str, list[float]] = {}
    places = {}
    for index, span in sorted(enumerate(spans), key=lambda pair: pair[1].start):
        busy = ends.setdefault(span.queue, [])
        free = (n for n, end in enumerate(busy) if end <= span.start)
        level = 0 if span.queue.startswith("compute") else next(free, len(busy))
        busy[level : level + 1] = [span.end]
        places[index] = _QUEUES.index(span.queue.split()[0]), len(span.queue), span.queue, level
    order = sorted(set(places.values()))
    names = ["" if level else queue for *_, queue, level in order]
    return names, [order.index(places[index]) for index in range(len(spans))]


def _ticks(seconds: float) -> Iterator[float]:
    power = 10.0 ** math.floor(math.log10(seconds / 10))
    step = next(power * n for n in (1, 2, 5, 10, 20) if seconds / (power * n) < 10)
    return (step * n for n in range(int(seconds / step) + 1))


def _bar(svg: Element, span: Span, left: float, right: float, middle: float) -> None:
    width = max(right - left - 0.8, 0.8)  # Neighbours stay apart, and the shortest visible.
    bar = _add(svg, "rect", span.kind, x=left, y=middle - _BAR / 2, width=width, height=_BAR, rx=1)
    details = f"{span.label}: {span.kernel or _KINDS[span.kind]}, {text.duration(span.seconds)}"
    SubElement(bar, "title").text = text.printable(details)
    if (room := int((width - 6) / _LETTER)) >= min(len(span.label), 8):
        _add(svg, "text", "inside", _cut(span.label, room), x=left + 3, y=middle + 4)


def _legend(svg: Element, spans: Sequence[Span], y: float) -> None:
    x: float = _LEFT
    for kind, name in _KINDS.items():
        if any(span.kind == kind for span in spans):
            _add(svg, "rect", kind, x=x, y=y - 10, width=12, height=12, rx=1)
            _add(svg, "text", "faint", name, x=x + 17, y=y)
            x += 40 + _LETTER * len(name)
    if any(span.waits for span in spans):
        _add(svg, "line", "wait", x1=x, y1=y - 10, x2=x + 12, y2=y + 2)
        _add(svg, "text", "faint", "the last event that a step awaited", x=x + 17, y=y)


def _cut(label: str, letters: int) -> str:
    return label if len(label) <= letters else f"{label[: letters - 1]}…"


def _add(svg: Element, tag: str, style: str, label: str = "", **settings: float | str) -> Element:
    element = SubElement(svg, tag, {"class": style})
    for name, value in settings.items():
        element.set(name.replace("_", "-"), value if isinstance(value, str) else f"{value:.1f}")
    element.text = text.printable(label)
    return element
