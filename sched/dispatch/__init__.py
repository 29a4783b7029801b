"""One dispatcher for each device: which waiting request goes next."""

from clsched.dispatch.dispatcher import Dispatcher
from clsched.dispatch.tenant import Request, Tenant

__all__ = ["Dispatcher", "Request", "Tenant"]
