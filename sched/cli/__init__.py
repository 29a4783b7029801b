"""The `clsched` command. It uses only the package's public interface."""

import sys
import traceback
from collections.abc import Callable, Iterable

import typer

from clsched import Error
from clsched.cli import commands, serve
from clsched.cli.text import printable

_COMMANDS: dict[str, Callable[..., None]] = {
    "devices": commands.devices,
    "run": commands.run,
    "bench": commands.bench,
    "tune": commands.tune,
    "explain": commands.explain,
    "serve": serve.serve,
}
_SHORT_HELP = {"help_option_names": ["-h", "--help"]}


def application(names: Iterable[str] = _COMMANDS) -> typer.Typer:
    app = typer.Typer(
        context_settings=_SHORT_HELP,
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,  # Help in rich's panels takes twice as long to appear.
    )
    for name in names:
        app.command(name, context_settings=_SHORT_HELP)(_COMMANDS[name])
    return app


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments == ["--version"]:
        from importlib.metadata import version

        print(f"clsched {version('clsched')}")
        return
    if verbose := arguments[:1] in (["--verbose"], ["-v"]):
        _log_to_stderr()
    try:
        _dispatch(arguments[verbose:])
    except Exception as error:
        if verbose:
            traceback.print_exc()
        lines = map(printable, _message(error).splitlines())
        sys.exit("Error: " + "\n".join(lines))


def _dispatch(arguments: list[str]) -> None:
    """Past a group's options typer imports pydantic, which would double the time to any help."""
    if arguments and (name := arguments[0]) in _COMMANDS:
        application([name])(arguments[1:], prog_name=f"clsched {name}")
    else:
        overview = application()
        overview.info.help = "Run ONNX models on any OpenCL device."
        overview.info.epilog = "Put --verbose first for a log and tracebacks. See also --version."
        overview(arguments, prog_name="clsched")


def _log_to_stderr() -> None:
    import structlog

    structlog.configure(
        wrapper_class=structlog.make_filtering_bound_logger("info"),
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return f"out of memory. {error}"
    if isinstance(error, Error | OSError):
        return " ".join([str(error), *getattr(error, "__notes__", ())])
    return f"{error!r}. This is a fault in clsched: `clsched --verbose ...` shows where"
