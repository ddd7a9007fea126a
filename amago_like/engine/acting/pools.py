"""Builds env pools as a run's options ask."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from amago_like.engine.games.lineup import Game, castings_of, open_games
from amago_like.envs import EnvPool, WorkerProcesses
from amago_like.envs.exploration import works_on_whole_batches
from amago_like.envs.makers import EnvMaker, SeveralAgentsError, listed, one_maker_each
from amago_like.envs.ownership import AlreadyInUseError
from amago_like.envs.vector.group import EnvGroup, Stepper
from amago_like.envs.vector.pool import UNCUT, refusing_exit
from amago_like.envs.vector.stand_ins import BorrowedEnvs, DeferredEnvs
from amago_like.envs.wrappers.base import ForwardingWrapper
from amago_like.envs.wrappers.levels import FixedLevels
from amago_like.envs.wrappers.repeat import ActionRepeat
from amago_like.errors import ConfigError, EnvError, warn
from amago_like.loading import TrajectoryWriter
from amago_like.settings import gin_state

if TYPE_CHECKING:
    from amago_like.engine.run.setup import RunSetup

Makers = EnvMaker | Sequence[EnvMaker]


def _wrapped(wrapper_type: Callable[..., Any], maker: Callable[[], Any], *arguments: Any) -> Any:
    return wrapper_type(maker(), *arguments)


def _within(wrappers: Sequence[tuple[Any, ...]], makers: list[Any]) -> list[Any]:
    """Return makers that add these wrappers, each of which is a class and its arguments."""
    for kind, *arguments in wrappers:
        makers = [functools.partial(_wrapped, kind, maker, *arguments) for maker in makers]
    return makers


def _further_copy(maker: Callable[[], ForwardingWrapper]) -> ForwardingWrapper:
    try:
        return maker()
    except (ConfigError, EnvError):
        raise
    except Exception as error:
        raise EnvError(
            f"A further copy of the env cannot be built: {_last_line(error)}. If only one can be "
            "open, set Experiment.parallel_actors = 1."
        ) from error


def _last_line(error: Exception) -> str:
    said = f"{type(error).__name__}: {error}".partition("\n  In call to configurable")[0]
    return said.strip().splitlines()[-1]


def build_pool(
    run: "RunSetup",
    makers: Makers,
    setting: str,
    seed: int,
    exploration: Callable[[Any], Any] | None = None,
    writer: TrajectoryWriter | None = None,
    length_range: tuple[int, int] = UNCUT,
    first_only: bool = False,
    levels: range | None = None,
    deferred: bool = False,
    trains: bool = False,
) -> EnvPool:
    """Build envs in the run's `env_mode`, or with `first_only`, one env in this process.

    `setting` names the makers in error messages. `levels` are the seeds of the episodes to play,
    which are dealt out over the envs of all ranks. `deferred` envs are built when first used.
    A game that `trains` has the opponents of training, and not those of the score.
    """
    vectorized = run.env_mode == "already_vectorized"
    count = 1 if vectorized else run.parallel_actors
    ranks = run.ranks
    if levels is not None:
        count = min(count, math.ceil(len(levels) / ranks.count))
    each = one_maker_each(makers, count, setting)
    if first_only:
        each = each[:1]
    given = list(listed(makers, setting))
    # For each env, the index of the first env that has the same maker.
    tasks = [given.index(given[index % len(given)]) for index in range(len(each))]
    for index, task in enumerate(tasks):
        if task != index:
            each[index] = functools.partial(_further_copy, each[index])
    if levels is not None:
        firsts = (levels.start + ranks.rank + row * ranks.count for row in range(count))
        each = [
            functools.partial(_wrapped, FixedLevels, maker, first, count * ranks.count)
            for maker, first in zip(each, firsts, strict=False)
        ]
    wrappers: list[tuple[Any, ...]] = []
    if run.action_repeat > 1:
        wrappers.append((ActionRepeat, run.action_repeat))
    if exploration is not None and not works_on_whole_batches(exploration):
        wrappers.append((exploration,))
        exploration = None
    each = _within(wrappers, each)

    def build(some: Sequence[Callable[[], ForwardingWrapper]]) -> Stepper:
        if run.env_mode == "async" and not first_only:
            return WorkerProcesses(some, seed, run.async_env_mp_context)
        return EnvGroup(some)

    try:
        with refusing_exit():
            stepper = DeferredEnvs(each, tasks, build) if deferred else build(each)
    except SeveralAgentsError:
        if run.action_repeat > 1:
            raise ConfigError(
                "A game cannot repeat actions. Set Experiment.action_repeat = 1."
            ) from None
        stepper = _games(run, given[: len(each)], len(each), trains, levels, wrappers)
        return EnvPool(stepper, seed, exploration, writer, length_range)
    if gin_state.bound(Game):
        stepper.close()
        raise ConfigError("--opponent, --seats and the settings of Game need a PettingZoo env.")
    if not vectorized and (rows := max(shape.rows for shape in stepper.shapes)) > 1:
        stepper.close()
        raise ConfigError(
            f"{setting} makes {rows} envs at once. Set Experiment.env_mode = 'already_vectorized'."
        )
    pool = EnvPool(stepper, seed, exploration, writer, length_range)
    if isinstance(stepper, DeferredEnvs):
        pool.env_names = list(stepper.names)
    return pool


def _games(
    run: "RunSetup",
    makers: Sequence[EnvMaker],
    count: int,
    trains: bool,
    levels: range | None,
    wrappers: Sequence[tuple[Any, ...]],
) -> EnvGroup:
    """Open `count` games in this process, where their other players can act in batches."""
    if levels is not None:
        levels = range(levels.start + run.ranks.rank, levels.stop, run.ranks.count)
    each = count // len(makers)
    opened = [functools.partial(open_games, run, one, each, trains, levels) for one in makers]
    with refusing_exit():
        return EnvGroup(_within(wrappers, opened))


def validation_pool(run: "RunSetup", train_envs: EnvPool) -> EnvPool:
    """Build the validation envs. Borrow the training envs if that fails, or the run says so."""
    makers, seed = run.val_makers, run.seed_for("val envs", run.start_number)
    may_borrow = run.may_lend_envs and isinstance(train_envs.stepper, EnvGroup | WorkerProcesses)
    may_borrow &= not castings_of(train_envs)  # whose opponents are not those of the score
    if run.val_in_train_envs and may_borrow:
        return EnvPool(BorrowedEnvs(train_envs), seed)
    try:
        envs = build_pool(run, makers, "make_val_env", seed)
    except Exception as error:
        is_mistake = isinstance(error, ConfigError) and not isinstance(error, AlreadyInUseError)
        if is_mistake or not may_borrow:
            raise
        warn(
            f"No more copies of the env can be built ({_last_line(error)}), so it is scored in "
            "those that train. Experiment.val_in_train_envs = True does that from the start."
        )
        return EnvPool(BorrowedEnvs(train_envs), seed)
    with ExitStack() as on_failure:
        on_failure.callback(envs.close)
        envs.reset()
        on_failure.pop_all()
    return envs
