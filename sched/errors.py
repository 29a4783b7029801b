"""The errors that callers see."""

import contextlib
from collections.abc import Iterable, Iterator

_NAMES_SHOWN = 12


class Error(Exception):
    """The base of every error that clsched raises."""


class ModelError(Error):
    """The model is damaged, inconsistent or uses something that is not supported."""


class InputError(Error):
    """A request's inputs do not suit the model. Other requests go on."""


class DeviceError(Error):
    """No device works, or the device failed."""


class Overloaded(Error):
    """Too many requests are waiting."""


class EngineClosed(Error):
    """The engine is not open, or was closed before the request ended."""


class ShapeError(ModelError):
    """An op's operands do not fit. The compiler blames the inputs if they chose the shapes."""


@contextlib.contextmanager
def blame(label: str) -> Iterator[None]:
    """Name the node in any error about it."""
    try:
        yield
    except Error as error:
        raise type(error)(f"node {label!r}: {error}") from error
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"node {label!r} is malformed: {error}") from error


def listed(names: Iterable[object]) -> str:
    """For a message."""
    texts = [repr(name) for name in names] or ["none"]
    return ", ".join(texts[:_NAMES_SHOWN]) + (", ..." if len(texts) > _NAMES_SHOWN else "")
