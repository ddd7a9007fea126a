"""The rollout worker steps the training envs, and hands their trajectories to the pool's writer.

| Back end | Weights come from | Trajectories go to |
|---|---|---|
| none | the agent that is being trained | the replay buffer |
| the disk, for actors | `latest/policy.pt` | files in the run folder |
| the second core (`second_core.py`) | a pipe | that pipe |
| Ray (`cluster/worker.py`) | the object store | the object store |
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from amago_like.contract import State
from amago_like.engine.acting.rollout import PolicyRunner
from amago_like.engine.games.lineup import castings_of
from amago_like.envs import EnvPool
from amago_like.envs.vector.histories import Histories
from amago_like.envs.vector.tally import StepSummary
from amago_like.system.seeding import seed_torch

Interact = Callable[..., tuple[State, Histories]]


class RolloutRequest(NamedTuple):
    """Asks for `timesteps` steps in each env. `reset` first ends the episodes in progress."""

    timesteps: int
    sample: bool
    weights_version: int
    reset: bool = False


@dataclass
class RolloutResult:
    """What a rollout gives besides its trajectories. The defaults describe one of no steps.

    Attributes:
        state: The policy's recurrent state, since episodes carry over to the next rollout.
        histories: The scores of the episodes that ended.
        step_counts: The steps of all envs by env name, and the steps of each env.
        seconds: This process's time, by activity.
    """

    state: State = None
    histories: Histories = field(default_factory=lambda: ([], []))
    step_counts: tuple[Counter[str], int] = field(default_factory=lambda: (Counter(), 0))
    summary: StepSummary = field(default_factory=lambda: StepSummary({}, []))
    seconds: dict[str, float] = field(default_factory=dict)


class RolloutWorker:
    """Collects training data, and knows nothing of the run around it.

    Args:
        seed_at: Maps the steps that each env has taken to torch's seed for the next rollout.
    """

    def __init__(self, runner: PolicyRunner, seed_at: Callable[[int], int]) -> None:
        self._runner, self._seed_at = runner, seed_at

    def collect(
        self, envs: EnvPool, request: RolloutRequest, state: State, interact: Interact | None = None
    ) -> RolloutResult:
        """Run one rollout. `interact` takes the place of `PolicyRunner.run`."""
        for casting in castings_of(envs):
            casting.weights_version = request.weights_version
        if request.reset or envs.needs_reset:
            envs.reset()
            state = None
        before = self._runner.seconds.copy()
        envs.weights_version = request.weights_version
        seed_torch(self._seed_at(envs.steps))
        interact = interact or self._runner.run
        try:
            state, histories = interact(
                envs, request.timesteps, hidden_state=state, sample=request.sample
            )
        finally:  # what was finished before an error is good data
            envs.save_finished_trajs()
        seconds = {name: now - before[name] for name, now in self._runner.seconds.items()}
        return RolloutResult(state, histories, envs.take_step_counts(), envs.tally.take(), seconds)

    def prefetch(self, envs: EnvPool, request: RolloutRequest) -> None:
        """Announce the next `collect`, so that a back end that works ahead can start on it."""

    def close(self) -> None:
        """Stop whatever the back end has started."""
