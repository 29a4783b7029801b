"""The manual's pages and their code blocks. As a script, it runs one page in the current folder.

Python blocks share a namespace and may await. Shell commands run between them, in order. A server
stays up until the page ends, on a free port in place of 8000.
"""

import ast
import asyncio
import contextlib
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
MARKDOWN = MarkdownIt().enable("table")

SET_UP = re.compile(
    r"(\w+=\S+ )*(sudo )?(make|pip|apt|git|cd|\. |\.ci/|python3? (-m (venv|benchmarks)|examples/))"
)
"""Commands that install, or that work in the checkout. They are checked, but not run here."""
_SERVER = re.compile(r"(\w+=\S+ )*(clsched serve|uvicorn) ")


class Block(NamedTuple):
    language: str
    text: str
    line: int
    run_by: str | None
    """From `<!-- run by tests/FILE -->` above the block, if it needs that test's set-up."""

    def commands(self):
        lines = map(str.strip, self.text.replace("\\\n", " ").splitlines())
        return [line for line in lines if self.language == "sh" and line and line[0] != "#"]


def blocks(page):
    tokens, found = MARKDOWN.parse(Path(page).read_text()), []
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type in ("fence", "code_block"):
            marker = before and re.match(r"<!-- run by (\S+) -->", before.content)
            found.append(Block(token.info, token.content, token.map[0] + 1, marker and marker[1]))
    return found


def compiled(page, block):
    source = "\n" * block.line + block.text  # So that a traceback shows the page's own lines.
    return compile(source, str(page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


@contextlib.contextmanager
def _serving(command, port):
    assert str(port) in command, f"give the server --port 8000: {command}"
    with subprocess.Popen(["bash", "-c", f"exec env {command.removesuffix('&')}"]) as server:
        try:
            while not _listens(port):
                assert server.poll() is None, f"it ended early: {command}"
                time.sleep(0.05)
            yield
        finally:
            server.terminate()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _run(page):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    names = {"__name__": "__main__"}
    with asyncio.Runner() as loop, contextlib.ExitStack() as server:
        for block in (block for block in blocks(page) if not block.run_by):
            block = block._replace(text=re.sub(r"\b8000\b", str(port), block.text))
            if block.language == "python" and (rest := eval(compiled(page, block), names)):
                loop.run(rest)
            for command in block.commands():
                if _SERVER.match(command):
                    server.close()
                    server.enter_context(_serving(command, port))
                elif not SET_UP.match(command):
                    subprocess.run(["bash", "-o", "pipefail", "-ec", command], check=True)


if __name__ == "__main__":
    _run(Path(sys.argv[1]))
