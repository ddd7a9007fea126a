"""Turning autocast off."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

__all__: list[str] = []


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()
