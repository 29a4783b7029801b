"""Logging, which is silent until the application configures structlog."""

from typing import Literal

import structlog

enabled = structlog.is_configured
"""Guards the calls on a request's path, whose arguments cost time too."""


def log(level: Literal["debug", "info", "warning", "error"], event: str, **fields: object) -> None:
    if enabled():
        getattr(structlog.get_logger("clsched"), level)(event, **fields)
