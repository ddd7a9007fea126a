"""Turning autocast off."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def autocasts(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if autocasts(device) else nullcontext()
