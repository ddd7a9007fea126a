"""Ways to go faster, and the share of the machine that each phase takes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import nn

from amago_like.loading import DiskTrajDataset, RLDataset
from amago_like.settings import Fraction, configurable
from amago_like.system.hardware import available_cores, keep_freed_memory, torch_threads

__all__ = ["Speedups"]

# Parameters times timesteps below which one more thread costs as much as it saves.
_WORK_PER_THREAD = 15_000_000


@configurable("engine")
class Speedups:
    """Ways to make a run faster. Those that suit any GPU are on by default.

    Args:
        asynchronous: On a GPU: pinned memory, the fused optimizer, and no host sync in an update.
        tf32: On a GPU: float32 matrix products in TensorFloat-32.
        cuda_graphs: On a GPU: replay each update, and each acting step, as one CUDA graph.
        compile: `torch.compile` the per-token layers, once for all lengths. It needs a C++
            compiler on a CPU, and takes about a minute.
        replay_share: On a GPU: the share of its memory that may hold the replay buffer.
        second_core: On a CPU: collect each epoch's data while the epoch before it trains, and
            validate meanwhile. The weights that collect are then an epoch old, with one core too.
    """

    def __init__(
        self,
        asynchronous: bool = True,
        tf32: bool = True,
        cuda_graphs: bool = True,
        compile: bool = False,
        replay_share: Fraction = 0.0,
        second_core: bool = False,
    ) -> None:
        self.asynchronous, self.tf32 = asynchronous, tf32
        self.cuda_graphs, self.compile = cuda_graphs, compile
        self.replay_share, self.second_core = replay_share, second_core
        self.notes: list[str] = []  # for the start-up summary

    def records_on(self, device: torch.device) -> bool:
        return self.cuda_graphs and device.type == "cuda"

    def is_asynchronous_on(self, device: torch.device) -> bool:
        return self.asynchronous and device.type == "cuda"

    def prepare_process(self, device: torch.device, until_closed: ExitStack) -> None:
        keep_freed_memory()
        torch.set_num_threads(min(torch.get_num_threads(), available_cores()))
        wants_tf32 = self.tf32 and device.type == "cuda"
        if wants_tf32 and torch.get_float32_matmul_precision() == "highest":
            torch.set_float32_matmul_precision("high")
            until_closed.callback(torch.set_float32_matmul_precision, "highest")

    def prepare_data(self, data: RLDataset, device: torch.device) -> None:
        if device.type != "cuda" or not self.replay_share:
            return
        room = int(self.replay_share * torch.cuda.get_device_properties(device).total_memory)
        if isinstance(data, DiskTrajDataset) and data.gather_on(device, room):
            self.notes = [f"up to {room / 1e9:.1f} GB of replay is on the GPU"]
        else:
            self.notes = ["replay is on the host, where this dataset or its loader workers sample"]

    def prepare_agent(self, agent: nn.Module) -> None:
        if not self.compile:
            return
        for module in agent.modules():
            for name in getattr(module, "per_token_methods", ()):
                setattr(module, name, _compiled_for_training(getattr(module, name)))


def _compiled_for_training(method: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a method once for all lengths. Only its inputs' first axis, the tokens, varies."""
    compiled = torch.compile(method)

    def call(*tensors: torch.Tensor) -> Any:
        if not torch.is_grad_enabled():
            return method(*tensors)
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(*tensors)

    return call


def threads_for(parameters: int, timesteps: int) -> AbstractContextManager[None]:
    return torch_threads(1 + parameters * timesteps // _WORK_PER_THREAD)
