"""The Open Inference Protocol over HTTP. It needs the extra `serve`."""

from clsched.serve.app import Server

__all__ = ["Server"]
