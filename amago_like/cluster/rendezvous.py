"""How the learners of an embedded Ray find each other without opening a port to the network."""

import os
import secrets
from dataclasses import dataclass
from typing import Any

import ray
import torch.distributed as dist
from ray import train
from ray.train.torch import TorchConfig

__all__: list[str] = []


def _join(path: str, backend: str) -> None:
    context = train.get_context()
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    rank, count = context.get_world_rank(), context.get_world_size()
    dist.init_process_group(backend, store=dist.FileStore(path, count), rank=rank, world_size=count)


class _FileBackend(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: "FileRendezvous") -> None:
        path = os.path.join(backend_config.folder, f"rendezvous-{secrets.token_hex(4)}")
        worker_group.execute(train.torch.config._set_torch_distributed_env_vars)
        ray.get(worker_group.execute_async(_join, path, backend_config.backend))


@dataclass
class FileRendezvous(TorchConfig):
    """Torch's usual store listens on every interface, whatever address it is given."""

    folder: str = ""

    @property
    def backend_cls(self) -> type:
        return _FileBackend
