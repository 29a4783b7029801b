"""Runs the `clsched` command in this process, which spares each test the start of a driver."""

import contextlib
import io

import pytest

from clsched.cli import main


def _call(arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit) as end:
        main([str(argument) for argument in arguments])
    return end.value.code, printed.getvalue()


def clsched(*arguments):
    """What it prints."""
    status, printed = _call(arguments)
    assert not status, status
    return printed


def fails(*arguments):
    """Its message."""
    status, _ = _call(arguments)
    assert str(status).startswith("Error: "), status
    return status


def saved(model, path):
    path.write_bytes(model.SerializeToString())
    return path
