"""Logging, which is silent until the application configures structlog."""

import functools
import sys
from typing import Literal


def enabled() -> bool:
    """Guards the calls on a request's path, whose arguments cost time too.

    structlog is slow to import, and cannot be configured until the application has done that.
    """
    is_configured = getattr(sys.modules.get("structlog"), "is_configured", None)
    return is_configured is not None and bool(is_configured())


def log(level: Literal["debug", "info", "warning", "error"], event: str, **fields: object) -> None:
    if enabled():
        getattr(_logger(), level)(event, **fields)


@functools.cache
def _logger() -> object:
    """A proxy, which follows structlog's configuration. Making one takes microseconds."""
    return sys.modules["structlog"].get_logger("clsched")
