"""Chooses the device to benchmark."""

from kernelpost_workers.devices import discover_devices
from kernelpost_workers.devices.base import DiscoveredDevice


def select_device(target: str) -> DiscoveredDevice:
    """Return a device of `target`, preferring a GPU and then CUDA. Exit if there is none."""
    discovery = discover_devices(target)
    if not discovery.devices:
        raise SystemExit(" ".join(discovery.unavailable_reasons.values()))
    return min(discovery.devices, key=lambda device: (device.info.kind != "gpu", device.info.target != "cuda"))
