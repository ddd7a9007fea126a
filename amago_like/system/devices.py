"""Chooses the device that a run trains on, and brings tensors back from it."""

import copy
import os
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from amago_like.errors import ConfigError

DeviceChoice = Literal["auto", "cpu", "cuda"]
T = TypeVar("T")


def launched_for_cpu() -> bool:
    """Return whether `accelerate launch --cpu` has started this process."""
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes")


def choose_device(wanted: str) -> str:
    """Return the type of the device to use. Choosing does not start CUDA."""
    named = os.environ.get("ACCELERATE_TORCH_DEVICE")
    if launched_for_cpu():
        named = named or "cpu"
    if named:
        kind = torch.device(named).type
        if wanted not in ("auto", kind):
            raise ConfigError(
                f"--device is {wanted}, but Accelerate has been told to use {named}. Drop one."
            )
        return kind
    if wanted != "cpu" and torch.cuda.is_available():
        return "cuda"
    if wanted == "cuda":
        cause = "sees no GPU" if torch.backends.cuda.is_built() else "was built without CUDA"
        raise ConfigError(f"--device is cuda, but torch {torch.__version__} {cause}.")
    return "cpu"


def visible_gpus(count: int) -> Sequence[str]:
    """Return the name that CUDA_VISIBLE_DEVICES has for each of this process's GPUs."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]


def on_host(content: T) -> T:
    """Return nested dicts, lists and tuples with their tensors on the CPU, after a single wait."""
    gpus: set[torch.device] = set()

    def send(item: Any) -> Any:
        if isinstance(item, Tensor):
            if item.is_cuda:
                gpus.add(item.device)
            return item.to("cpu", non_blocking=item.is_cuda)
        if isinstance(item, dict):
            moved = copy.copy(item)  # which keeps the metadata of a state dict
            for key, value in item.items():
                moved[key] = send(value)
            return moved
        return type(item)(map(send, item)) if type(item) in (list, tuple) else item

    arrived: T = send(content)
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    return arrived
