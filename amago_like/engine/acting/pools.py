"""Building env pools as a run's options ask, and pooling their episodes over the ranks."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

from amago_like.contract import State
from amago_like.engine.run.view import RunView
from amago_like.envs import EnvPool, ReturnHistory, SpecialMetricHistory, WorkerProcesses
from amago_like.envs.exploration import works_on_whole_batches
from amago_like.envs.makers import EnvMaker, one_maker_each
from amago_like.envs.vector.group import EnvGroup, Stepper
from amago_like.envs.vector.histories import Histories
from amago_like.envs.vector.pool import UNCUT
from amago_like.envs.wrappers.levels import FixedLevels
from amago_like.envs.wrappers.repeat import ActionRepeat
from amago_like.errors import ConfigError
from amago_like.loading import TrajectoryWriter

__all__: list[str] = []


class ActingHost(RunView, Protocol):
    env_mode: Literal["async", "sync", "already_vectorized"]
    async_env_mp_context: str | None
    parallel_actors: int
    action_repeat: int

    def interact(
        self,
        envs: EnvPool,
        timesteps: int,
        hidden_state: State = None,
        render: bool = False,
        save_on_done: bool = False,
        episodes: int | None = None,
        sample: bool = True,
    ) -> tuple[State, Histories]: ...
    def policy_metrics(
        self, returns: Sequence[ReturnHistory], specials: Sequence[SpecialMetricHistory] | None
    ) -> dict[str, float]: ...


def _wrapped(wrapper_type: Callable[..., Any], maker: Callable[[], Any], *arguments: Any) -> Any:
    return wrapper_type(maker(), *arguments)


def build_pool(
    experiment: ActingHost,
    makers: EnvMaker | Sequence[EnvMaker],
    setting: str,
    seed: int,
    exploration: Callable[[Any], Any] | None = None,
    writer: TrajectoryWriter | None = None,
    length_range: tuple[int, int] = UNCUT,
    first_only: bool = False,
    levels: range | None = None,
) -> EnvPool:
    """Envs in the experiment's `env_mode`, or with `first_only`, one env in this process.

    `setting` names the makers in error messages. `levels` are the seeds of the episodes to play,
    which are dealt out over the envs of all ranks.
    """
    vectorized = experiment.env_mode == "already_vectorized"
    count, ranks = 1 if vectorized else experiment.parallel_actors, experiment.ranks
    if levels is not None:
        count = min(count, math.ceil(len(levels) / ranks.count))
    each = one_maker_each(makers, count, setting)
    each = each[:1] if first_only else each
    if levels is not None:
        firsts = (levels.start + ranks.rank + row * ranks.count for row in range(count))
        each = [
            functools.partial(_wrapped, FixedLevels, maker, first, count * ranks.count)
            for maker, first in zip(each, firsts, strict=False)
        ]
    if (repeat := experiment.action_repeat) > 1:
        each = [functools.partial(_wrapped, ActionRepeat, maker, repeat) for maker in each]
    if exploration is not None and not works_on_whole_batches(exploration):
        each = [functools.partial(_wrapped, exploration, maker) for maker in each]
        exploration = None
    stepper: Stepper
    if experiment.env_mode == "async" and not first_only:
        stepper = WorkerProcesses(each, seed, experiment.async_env_mp_context)
    else:
        stepper = EnvGroup(each)
    if not vectorized and (rows := max(shape.rows for shape in stepper.shapes)) > 1:
        stepper.close()
        raise ConfigError(
            f"{setting} makes {rows} envs at once. Set Experiment.env_mode = 'already_vectorized'."
        )
    return EnvPool(stepper, seed, exploration, writer, length_range)


def pooled_metrics(experiment: ActingHost, histories: Histories) -> dict[str, float]:
    """Over the episodes of all ranks. Every rank must call it."""
    returns, specials = zip(*experiment.ranks.gather(histories), strict=True)
    return experiment.policy_metrics(
        [history for mine in returns for history in mine],
        [history for mine in specials for history in mine],
    )
