"""A DataLoader whose batch k depends only on a seed, k and the data."""

from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from amago_like.loading.batch import Batch
from amago_like.loading.datasets.base import BatchSize, RLDataset
from amago_like.system.processes import follow_parent, holding_stop_signals


class _Batches(Dataset):
    def __init__(self, dataset: RLDataset, size: BatchSize, seed: int) -> None:
        self.dataset, self.size, self.seed = dataset, size, seed

    def __getitem__(self, number: int) -> Batch:
        return self.dataset.numbered_batch(self.size, self.seed, number)


class _NextNumbers(Sampler):
    """Each pass gives the next `count` numbers."""

    def __init__(self, first: int, count: int) -> None:
        self.first, self.count = first, count

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[int]:
        self.first += self.count
        yield from range(self.first - self.count, self.first)


class _Loader(DataLoader):
    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        with holding_stop_signals():
            return super().__iter__()


def _unchanged(batch: Batch) -> Batch:
    return batch


def make_loader(
    dataset: RLDataset,
    size: BatchSize,
    seed: int,
    numbers: range,
    workers: int = 0,
    pin_memory: bool = False,
) -> DataLoader:
    """Workers start with each pass, which is how they come to see the dataset's newest state."""
    return _Loader(
        _Batches(dataset, size, seed),
        batch_size=None,
        sampler=_NextNumbers(numbers.start, len(numbers)),
        collate_fn=_unchanged,  # type: ignore[arg-type]
        num_workers=workers,
        pin_memory=pin_memory,
        worker_init_fn=follow_parent,
        generator=torch.Generator(),  # so that starting a pass draws nothing from the global one
    )
