"""Devices: discovery, programs, and the threads and files that serve them."""

from clsched.device.device import Device
from clsched.device.discovery import DeviceChoice, DeviceListing, devices, open_device
from clsched.device.facts import describe

__all__ = ["Device", "DeviceChoice", "DeviceListing", "describe", "devices", "open_device"]
