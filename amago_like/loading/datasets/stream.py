"""Training on the batches of a user's own loader."""

from collections.abc import Iterable, Iterator
from typing import Any

from amago_like.errors import ConfigError
from amago_like.loading.batch import Batch, RLData, RLData_pad_collate
from amago_like.loading.datasets.base import BatchSize, RLDataset
from amago_like.loading.protocols import RunSettings
from amago_like.settings import configurable
from amago_like.system.seeding import borrowed_globals, derive_seed

__all__ = ["StreamDataset"]

_DRY = object()


@configurable("loading")
class StreamDataset(RLDataset):
    """Takes batches from `loader` in its order, and starts it again whenever it runs dry.

    The loader sets the size of a batch. Ranks take its batches in turn. The global generators are
    seeded for it, and a resumed run reads it up to where it was, so that shuffling repeats.

    Args:
        loader: Anything that can be iterated over more than once, or a function that gives an
            iterator. Each item is a `Batch`, or a list of `RLData`.
    """

    def __init__(self, loader: Any) -> None:
        super().__init__()
        if not (isinstance(loader, Iterable) or callable(loader)):
            raise ConfigError(f"{type(self).__name__}.loader is {loader!r}, which gives no items.")
        self.loader = loader
        self._rank, self._ranks = 0, 1
        self._items: Iterator[Any] | None = None
        self._pass_start = self._read = 0  # both count items

    @property
    def save_new_trajs_to(self) -> None:
        return None

    def get_description(self) -> str:
        return f"the batches of a {type(self.loader).__name__}"

    def describe_batch(self, size: BatchSize) -> str:
        return "the loader's size"

    def configure_from_experiment(self, experiment: RunSettings) -> None:
        if experiment.dloader_workers:
            raise ConfigError(
                "A stream is read in order. Set Experiment.dloader_workers = 0, and give your "
                "loader workers of its own."
            )
        self._rank, self._ranks = experiment.ranks.rank, experiment.ranks.count
        self._run = experiment
        super().configure_from_experiment(experiment)

    def sample_random_trajectory(self) -> RLData:
        raise ConfigError(f"A {type(self).__name__} gives whole batches, so it cannot be mixed.")

    def to_batch(self, item: Any, seed: int) -> Batch:
        """Override it for items of another form. `seed` is for any random choice."""
        if isinstance(item, Batch):
            return Batch(**vars(item)) if type(item) is Batch else item  # `to` works in place
        if isinstance(item, list | tuple) and item and all(isinstance(i, RLData) for i in item):
            return RLData_pad_collate(item)
        raise ConfigError(f"The loader gave a {type(item).__name__}, not a Batch or RLData list.")

    def _start(self) -> Iterator[Any]:
        return iter(self.loader if isinstance(self.loader, Iterable) else self.loader())

    def _next_item(self) -> Any:
        while True:
            with borrowed_globals(derive_seed(self._run.run_seed, "stream", self._read)):
                if self._items is None:
                    self._items, self._pass_start = self._start(), self._read
                item = next(self._items, _DRY)
            if item is not _DRY:
                self._read += 1
                return item
            if self._read == self._pass_start:
                raise ConfigError(
                    "The loader ran dry, and gave nothing when it was started again. Give a "
                    "function that makes the generator, not the generator."
                    if self._read
                    else "The loader gives no batches."
                )
            self._items = None

    def numbered_batch(self, size: BatchSize, seed: int, number: int) -> Batch:
        wanted = number * self._ranks + self._rank
        if wanted < self._read:
            self._items, self._read = None, self._pass_start if wanted >= self._pass_start else 0
        while self._read < wanted:
            self._next_item()
        return self.to_batch(self._next_item(), derive_seed(seed, number))

    def sample_batch(self, size: BatchSize, seed: int) -> Batch:
        with borrowed_globals(seed):
            item = next(self._start(), _DRY)
        if item is _DRY:
            raise ConfigError("The loader gives no batches.")
        return self.to_batch(item, seed)

    def held_out_batches(self, size: BatchSize, count: int) -> Iterator[Batch]:
        """One whole pass."""
        return (self.to_batch(item, derive_seed(k)) for k, item in enumerate(self._start()))

    def state_dict(self) -> dict[str, Any]:
        return {"pass_start": self._pass_start}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._items, self._read, self._pass_start = None, state["pass_start"], state["pass_start"]
