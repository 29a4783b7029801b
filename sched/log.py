"""Logging, which is silent until the application configures structlog."""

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
        getattr(sys.modules["structlog"].get_logger("clsched"), level)(event, **fields)
