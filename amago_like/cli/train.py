"""Train an agent."""

import argparse
import fcntl
import math
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import gin

from amago_like.cli import seeds
from amago_like.cli.supervisor import ActorGroup
from amago_like.cli_utils import make_experiment_collect_only
from amago_like.cluster import train_on_ray
from amago_like.engine.logging.reporting import Console, describe_scores, print_line
from amago_like.engine.run.folder import RunFolder
from amago_like.errors import ConfigError, warn
from amago_like.experiment import Experiment
from amago_like.files import require_writable
from amago_like.processes import end_with_parent
from amago_like.settings.checks import Count, checked
from amago_like.settings.config_files import bind, load_config, shipped_names
from amago_like.settings.gin_state import bound

__all__: list[str] = []

RECIPE = "popgym"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    shipped = ", ".join(shipped_names())
    add("--config", action="append", default=[], metavar="X", help=f"a gin file, or: {shipped}")
    add(
        "--env",
        metavar="ID",
        help="a Gymnasium id, module:id or module:Class; replaces a config's env",
    )
    add("--bind", action="append", default=[], metavar="'A.b = v'", help="a setting, applied last")
    add("--run-dir", type=Path, metavar="DIR", help="default: a new folder under runs/")
    add("--seed", type=int, metavar="N")
    add("--seeds", type=int, nargs="+", metavar="N", help="train each in turn, into DIR/seed-N")
    add("--resume", action="store_true", help="continue the run, or start it if it is new")
    add("--init-from", metavar="RUN", help="start from another run's weights")
    add("--mode", choices=["both", "collect", "learn"], default="both", help="this process's role")
    add("--actors", type=int, default=0, metavar="N", help="learn here, and supervise N actors")
    add("--ray", metavar="ADDRESS", help="collect and learn on Ray: local, auto or HOST:PORT")
    add("--max-minutes", type=float, metavar="M", help="stop cleanly after this long")
    add("--target-score", type=float, metavar="S", help="stop once evaluation confirms this score")


def configure(flags: argparse.Namespace) -> None:
    """The default recipe, then each config, then the flags, then --bind."""
    load_config(RECIPE, *flags.config)
    if flags.env is not None:
        bind("Experiment.make_train_env", flags.env)
        bind("Experiment.make_val_env", None)
    if flags.run_dir is not None:
        place = Path(os.path.abspath(flags.run_dir.expanduser()))
        bind("Experiment.ckpt_base_dir", str(place.parent))
        bind("Experiment.run_name", place.name)
    for name in ("seed", "init_from", "max_minutes", "target_score"):
        if getattr(flags, name) is not None:
            bind(f"Experiment.{name}", getattr(flags, name))
    if flags.resume:
        bind("Experiment.resume", True)
    load_config(bindings=flags.bind)
    given = {name for name, value in bound(Experiment).items() if value is not None}
    if given & {"budget", "max_minutes"} and "epochs" not in given:
        bind("Experiment.epochs", math.inf)


def _take_role(experiment: Experiment, mode: str) -> None:
    """Here the learner validates, so that it can stop at a target and write the summary."""
    if mode == "collect":
        make_experiment_collect_only(experiment)
        experiment.epochs, experiment.budget = math.inf, None
        experiment.val_interval = experiment.target_score = None
    elif mode == "learn":
        experiment.start_collecting_at_epoch, experiment.always_save_latest = math.inf, True


def _own_folder(folder: RunFolder, resume: bool, cleanup: ExitStack) -> None:
    """Refuse to train over another run, or beside a live one."""
    folder.refuse_to_overwrite(resume)
    require_writable(folder.ckpts)
    lock = cleanup.enter_context(open(folder.ckpts / "lock", "w"))  # noqa: SIM115
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError) as error:
        raise ConfigError(
            f"Another process is training in {folder.path}. Stop it first."
        ) from error
    except OSError as error:
        warn(f"Cannot lock {folder.path} ({error.strerror}), so nothing keeps a second run out.")


def _scored_experiment() -> Experiment:
    experiment = Experiment()
    experiment.always_score = True
    return experiment


def run(flags: argparse.Namespace) -> int:
    if checked("--actors", flags.actors, Count) and flags.mode == "collect":
        raise ConfigError("--actors starts a learner too, so it cannot go with --mode collect.")
    if flags.ray is not None and (flags.actors or flags.mode != "both" or "RANK" in os.environ):
        raise ConfigError(
            "--ray starts every process itself: drop --actors, --mode or the launcher."
        )
    if flags.seeds is None:
        _train(flags)
    else:
        _train_seeds(flags)
    return 0


def _build(flags: argparse.Namespace) -> Experiment:
    gin.clear_config()
    configure(flags)
    experiment = _scored_experiment()
    if experiment.run_name is None and (flags.resume or flags.mode != "both"):
        flag = "--resume" if flags.resume else f"--mode {flags.mode}"
        raise ConfigError(f"{flag} needs to know the run's folder. Add --run-dir DIR.")
    return experiment


def _train_seeds(flags: argparse.Namespace) -> None:
    """An error or a signal in one seed is raised through here, and so stops the rest."""
    seeds.check_flags(flags)
    with _build(flags) as plan:
        plan.check_options()
        folders = seeds.choose_folders(plan, flags.seeds)
        console = Console(plan.verbose and plan.ranks.is_main)
        for place, (seed, folder) in enumerate(folders.items(), 1):
            heading = f"Seed {seed} ({place} of {len(folders)})"
            if plan.ranks.from_main(plan.ranks.is_main and seeds.is_finished(folder, plan)):
                console.say(f"{heading} is finished, and is passed over.")
            else:
                console.say(heading)
                _train(seeds.flags_for(flags, seed, folder))
        if plan.ranks.is_main:
            console.say(seeds.describe_outcome(list(folders.values())))


def _train(flags: argparse.Namespace) -> None:
    with ExitStack() as cleanup:
        experiment = cleanup.enter_context(_build(flags))
        if (flags.actors or flags.mode == "collect") and not experiment.collects:
            raise ConfigError(
                f"This run of {experiment.agent_type.__name__} collects nothing, so it cannot have "
                "actors. Drop --actors or --mode collect."
            )
        _take_role(experiment, "learn" if flags.actors else flags.mode)
        experiment.check_options()
        folder = experiment.folder
        if experiment.owns_folder:
            require_writable(folder.path)
            _own_folder(folder, experiment.resume, cleanup)
        if "TORCHELASTIC_RUN_ID" in os.environ:  # or a killed launcher would leave its ranks
            end_with_parent(cleanly=True)
        if flags.ray is not None:
            bind("Experiment.run_name", experiment.run_name)
            print_line(_describe_outcome(train_on_ray(flags.ray, _scored_experiment), folder))
            return
        experiment.start()
        if flags.actors and experiment.ranks.is_main:
            cleanup.enter_context(ActorGroup(experiment, flags.given, flags.actors))
        experiment.learn()
        if experiment.is_actor:
            experiment.console.say(f"Stopped after {experiment.progress.frames.total():,} frames.")
        else:
            experiment.console.say(_describe_outcome(experiment.outcome, folder))


def _describe_outcome(outcome: dict[str, Any], folder: RunFolder) -> str:
    score = "no score" if outcome["score"] is None else f"score {outcome['score']:.4g}"
    if outcome["stopped_by"] == "steps_per_run":
        return f"Paused after {outcome['gradient_steps']:,} updates. Go on with --resume."
    chart = describe_scores(outcome["final_evaluation"])
    return (f"Averages over the final evaluation:\n{chart}\n" if chart else "") + (
        f"Done ({outcome['stopped_by']}): {score} after {outcome['seconds']:.1f} seconds, "
        f"{outcome['total_frames']:,} frames and {outcome['gradient_steps']:,} updates. "
        f"The run is in {folder.path}"
    )
