"""Losses on data that is not trained on."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from amago_like.agent import BaseAgent
from amago_like.engine.logging.tracking import plain_metrics
from amago_like.errors import ConfigError
from amago_like.loading import Batch
from amago_like.system.seeding import derive_seed, seed_torch

if TYPE_CHECKING:
    from amago_like.engine.run.setup import RunSetup

LOSS = "Loss"


@contextmanager
def _restoring_buffers(agent: nn.Module) -> Iterator[None]:
    """Undo what a block does to the running statistics, which computing a loss may move."""
    buffers = [(buffer, buffer.clone()) for buffer in agent.buffers()]
    try:
        yield
    finally:
        for buffer, before in buffers:
            buffer.copy_(before)


@torch.no_grad()
def held_out_means(
    run: "RunSetup",
    agent: BaseAgent,
    batches: Iterable[Batch],
    measure: Callable[[Batch], dict[str, Any]] | None = None,
) -> dict[str, float]:
    """Return means over all real transitions, whatever the batches' sizes.

    Every rank goes through every batch, since a loss may reduce statistics over the ranks.
    `measure` gives a batch's metrics. By default they are the agent's loss and its parts.
    """
    agent.eval()

    def losses(batch: Batch) -> dict[str, Any]:
        loss, metrics, _ = agent.loss(batch, False)
        return {name: v for name, v in metrics.items() if name.endswith(LOSS)} | {LOSS: loss}

    sums: dict[str, float] = {}
    counts, windows = Counter[str](), 0
    for number, batch in enumerate(batches):
        seed_torch(derive_seed("held out", number))
        steps, windows = int(batch.lengths.sum()), windows + len(batch.lengths)
        with _restoring_buffers(agent), run.caster():
            metrics = plain_metrics((measure or losses)(batch.to(run.DEVICE)))
        for name, value in metrics.items():
            sums[name], counts[name] = sums.get(name, 0) + steps * value, counts[name] + steps
    if not windows:
        raise ConfigError("The held-out data gave no batch to validate on.")
    means = {name: total / counts[name] for name, total in sums.items()}
    return run.ranks.from_main(means | {"Held-out Windows": windows})
