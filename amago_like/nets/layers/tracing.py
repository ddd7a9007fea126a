"""Telling eager execution from a trace, which would record a shortcut as if it always held."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def is_tracing() -> bool:
    """Under `torch.compile`, `torch.export`, a dispatch mode, a JIT trace or a CUDA capture."""
    if torch.compiler.is_compiling() or is_in_torch_dispatch_mode() or torch.jit.is_tracing():
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def can_branch_on(tensor: Tensor) -> bool:
    """Reading its value neither waits for a device nor bakes it into a graph."""
    return tensor.is_cpu and not is_tracing()


def may_have_any(mask: Tensor) -> bool:
    return not can_branch_on(mask) or any(mask.tolist())
