"""The rollout worker: weights come in from a source, and trajectories go out to a sink."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from amago_like.contract import State
from amago_like.engine.acting.rollout import PolicyRunner
from amago_like.engine.distributed.exchange import LearnerStatus, WeightChannel
from amago_like.envs import EnvPool
from amago_like.envs.vector.histories import Histories
from amago_like.system.seeding import seed_torch

__all__: list[str] = []


class Rollout(NamedTuple):
    """The episodes that ended in one collection, and its seconds by activity."""

    histories: Histories
    seconds: dict[str, float]


class RolloutWorker:
    """Collects training data, and knows nothing of the run around it.

    Each collection seeds torch's generator from the worker's own seed.

    Args:
        envs: Their `writer` is the sink.
        runner: Holds the policy. A trainer, which collects and updates in turn, passes the agent
            that it trains; any other worker has a copy of its own.
        weights: The source that `load_weights` reads.
        seed_at: From the steps that each env has taken, to the seed of the next collection.

    Attributes:
        state: The policy's recurrent state. Episodes carry over from one collection to the next.
    """

    def __init__(
        self,
        envs: EnvPool,
        runner: PolicyRunner,
        weights: WeightChannel,
        seed_at: Callable[[int], int],
    ) -> None:
        self.envs, self.runner, self.weights, self.seed_at = envs, runner, weights, seed_at
        self.state: State = None
        self._batching_writes = False

    def load_weights(self) -> LearnerStatus | None:
        """Take the newest. None if there are none."""
        return self.weights.fetch(self.runner.agent)

    def reset(self) -> None:
        self.envs.reset()
        self.state = None

    def collect(
        self,
        timesteps: int,
        sample: bool,
        weights_version: int,
        interact: Callable[..., tuple[State, Histories]] | None = None,
        surroundings: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> Rollout:
        """Take `timesteps` steps in each env, through `interact` if it is given.

        `surroundings` is entered once the seed and the weights' version are set.
        """
        if self.envs.needs_reset:
            self.reset()
        before = self.runner.seconds.copy()
        self.envs.weights_version = weights_version
        seed_torch(self.seed_at(self.envs.steps))
        with surroundings():
            self.state, histories = (interact or self.runner.interact)(
                self.envs, timesteps, hidden_state=self.state, sample=sample
            )
        seconds = {name: now - before[name] for name, now in self.runner.seconds.items()}
        return Rollout(histories, seconds)

    def deliver(self) -> None:
        """Hand the finished trajectories to the sink, and have it write them unless batching."""
        self.envs.save_finished_trajs()
        if self.envs.writer is not None and not self._batching_writes:
            self.envs.writer.flush()

    @contextmanager
    def batching_writes(self, on: bool) -> Iterator[None]:
        """Let the sink gather several collections into a file, if nobody else waits for them."""
        self._batching_writes = on
        try:
            yield
        finally:
            self._batching_writes = False
