"""The rollout worker takes weights from a source, and sends trajectories to a sink.

| Back end | Weights come from | Trajectories go to |
|---|---|---|
| none | the agent that is being trained | the replay buffer |
| the disk, for actors | `latest/policy.pt` | files in the run folder |
| the second core (`second_core.py`) | a pipe | that pipe |
| Ray (`cluster/worker.py`) | the object store | the object store |
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from amago_like.contract import State
from amago_like.engine.acting.rollout import PolicyRunner
from amago_like.engine.distributed.exchange import LearnerStatus, WeightChannel
from amago_like.envs import EnvPool
from amago_like.envs.vector.histories import Histories
from amago_like.envs.vector.tally import StepSummary
from amago_like.system.seeding import seed_torch

Interact = Callable[..., tuple[State, Histories]]
Surroundings = Callable[[], AbstractContextManager[object]]


class RolloutRequest(NamedTuple):
    """Asks for `timesteps` steps in each env. `reset` first ends the episodes in progress."""

    timesteps: int
    sample: bool
    weights_version: int
    reset: bool = False


class RolloutResult(NamedTuple):
    """The scores of the episodes that ended in a rollout, and its seconds by activity."""

    histories: Histories
    seconds: dict[str, float]


class RolloutWorker:
    """Collects training data, and knows nothing of the run around it.

    Args:
        envs: The envs to step. Their `writer` is the sink.
        runner: Runs the policy. A process that both collects and learns passes the agent that it
            trains, and any other has a copy of its own.
        weights: The source that `load_weights` reads.
        seed_at: Maps the steps that each env has taken to torch's seed for the next rollout.

    Attributes:
        state: The policy's recurrent state. Episodes carry over from one rollout to the next.
    """

    def __init__(
        self,
        envs: EnvPool,
        runner: PolicyRunner,
        weights: WeightChannel,
        seed_at: Callable[[int], int],
    ) -> None:
        self.runner, self.weights, self.seed_at = runner, weights, seed_at
        self.state: State = None
        self._batching_writes = False
        self.use_envs(envs)

    def use_envs(self, envs: EnvPool) -> None:
        self.envs = envs
        self._frames_taken, self._steps_taken = Counter[str](), 0

    def load_weights(self) -> LearnerStatus | None:
        """Load the newest weights, and return their status. Return None if there are none."""
        return self.weights.fetch(self.runner.agent)

    def reset(self) -> None:
        self.envs.reset()
        self.state = None

    def prefetch(self, request: RolloutRequest) -> None:
        """Announce the next `collect`. A back end that works ahead starts on it, unless it has."""

    def collect(
        self,
        request: RolloutRequest,
        interact: Interact | None = None,
        surroundings: Surroundings = nullcontext,
    ) -> RolloutResult | None:
        """Step the envs, and hand their finished trajectories to the sink.

        Args:
            interact: Takes the place of `PolicyRunner.run`.
            surroundings: Is entered around the steps, once the seed and the version are set.

        Returns:
            The result, or None if the run began to stop while it waited for another process.
        """
        if request.reset or self.envs.needs_reset:
            self.reset()
        before = self.runner.seconds.copy()
        self.envs.weights_version = request.weights_version
        seed_torch(self.seed_at(self.envs.steps))
        try:
            with surroundings():
                self.state, histories = (interact or self.runner.run)(
                    self.envs, request.timesteps, hidden_state=self.state, sample=request.sample
                )
        finally:  # what was finished before an error is good data
            self.envs.save_finished_trajs()
        seconds = {name: now - before[name] for name, now in self.runner.seconds.items()}
        return RolloutResult(histories, seconds)

    def take_step_counts(self) -> tuple[Counter[str], int]:
        """Return the steps since the last call: in all by env name, and for each env."""
        frames, steps = self.envs.frames_by_env_name(), self.envs.steps
        new = frames - self._frames_taken, steps - self._steps_taken
        self._frames_taken, self._steps_taken = frames, steps
        return new

    def take_step_summary(self) -> StepSummary:
        """Return statistics of the actions and rewards since the last call."""
        return self.envs.tally.take()

    def deliver(self) -> None:
        """Have the sink write the finished trajectories, unless it is batching its writes."""
        self.envs.save_finished_trajs()
        if self.envs.writer is not None and not self._batching_writes:
            self.envs.writer.flush()

    @contextmanager
    def batching_writes(self, on: bool) -> Iterator[None]:
        """Let the sink gather several rollouts into a file, if no other process waits for them."""
        self._batching_writes = on
        try:
            yield
        finally:
            self._batching_writes = False

    def close(self) -> None:
        """Stop whatever the back end has started. `envs` belong to the caller."""
