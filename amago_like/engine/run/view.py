"""What the engine's parts see of an `Experiment`. Each part adds the few members that it uses."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from amago_like.agent import BaseAgent
from amago_like.engine.distributed.ranks import Ranks
from amago_like.engine.logging.reporting import Console
from amago_like.engine.run.folder import RunFolder
from amago_like.engine.run.role import Role
from amago_like.engine.run.schedule import Progress
from amago_like.engine.run.stopping import Stopper
from amago_like.loading import BatchSize, RLDataset

__all__: list[str] = []


class RunView(Protocol):
    progress: Progress
    stopper: Stopper
    console: Console

    @property
    def ranks(self) -> Ranks: ...
    @property
    def process_role(self) -> Role: ...
    @property
    def role(self) -> Role: ...
    @property
    def DEVICE(self) -> torch.device: ...
    @property
    def policy(self) -> BaseAgent: ...
    @property
    def data(self) -> RLDataset: ...
    @property
    def size_of_batches(self) -> BatchSize: ...
    @property
    def folder(self) -> RunFolder: ...
    @property
    def weights_version(self) -> int: ...
    @property
    def epoch(self) -> int: ...

    def seed_for(self, *labels: int | str) -> int: ...
    def caster(self) -> AbstractContextManager[Any]: ...
    def log(self, metrics_dict: dict[str, Any], key: str) -> None: ...
