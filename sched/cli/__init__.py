"""The `clsched` command. It uses only the package's public interface."""

import sys
import traceback
from typing import Annotated

import typer

from clsched import Error
from clsched.cli import commands, serve
from clsched.cli.text import printable

# Help in rich's panels takes twice as long to appear.
app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)
app.command()(commands.devices)
app.command()(commands.run)
app.command()(commands.bench)
app.command()(commands.tune)
app.command()(commands.explain)
app.command()(serve.serve)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"clsched {version('clsched')}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _start(
    context: typer.Context,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Log what happens, and show tracebacks.")
    ] = False,
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run ONNX models on any OpenCL device."""
    context.obj["verbose"] = verbose
    if verbose:
        import structlog

        structlog.configure(
            wrapper_class=structlog.make_filtering_bound_logger("info"),
            logger_factory=structlog.PrintLoggerFactory(sys.stderr),
        )


def main(arguments: list[str] | None = None) -> None:
    shared = {"verbose": False}
    try:
        app(arguments, prog_name="clsched", obj=shared)
    except Exception as error:
        if shared["verbose"]:
            traceback.print_exc()
        lines = map(printable, _message(error).splitlines())
        sys.exit("Error: " + "\n".join(lines))


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return f"out of memory. {error}"
    if isinstance(error, Error | OSError):
        return " ".join([str(error), *getattr(error, "__notes__", ())])
    return f"{error!r}. This is a fault in clsched: `clsched --verbose ...` shows where"
