"""How the learners of an embedded Ray find each other without opening a port to the network."""

import os
import secrets
from dataclasses import dataclass
from typing import Any

import ray
import torch.distributed as dist
from ray import train
from ray.train.torch import TorchConfig, get_device


def _join(path: str, backend: str) -> None:
    context = train.get_context()
    rank, count = context.get_world_rank(), context.get_world_size()
    # What Accelerate reads. There is one node, so the local numbers are the global ones.
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count)))
    os.environ.update(MASTER_ADDR="127.0.0.1", ACCELERATE_TORCH_DEVICE=str(get_device()))
    dist.init_process_group(backend, store=dist.FileStore(path, count), rank=rank, world_size=count)


class _FileBackend(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: "FileRendezvous") -> None:
        path = os.path.join(backend_config.folder, f"rendezvous-{secrets.token_hex(4)}")
        ray.get(worker_group.execute_async(_join, path, backend_config.backend))


@dataclass
class FileRendezvous(TorchConfig):
    """Has ranks meet through a file, since torch's TCP store listens on every interface."""

    folder: str = ""

    @property
    def backend_cls(self) -> type:
        return _FileBackend
