"""Starts a run: it resolves the settings, builds the `Experiment`, locks the folder and learns."""

import fcntl
import functools
import math
import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from amago_like.cluster import train_on_ray
from amago_like.engine.distributed.actors import ActorGroup
from amago_like.engine.logging.reporting import (
    Console,
    describe_estimate,
    describe_sample,
    describe_scores,
    print_line,
)
from amago_like.engine.logging.summary import PAUSES, Outcome
from amago_like.engine.run.folder import RunFolder
from amago_like.engine.run.role import Backends, Role
from amago_like.envs.makers import EnvMaker
from amago_like.envs.oracle import GivenPolicy
from amago_like.errors import ConfigError, warn
from amago_like.experiment import Experiment
from amago_like.loading import DiskTrajDataset
from amago_like.loading.formats import HELD_OUT
from amago_like.report.findings import findings
from amago_like.report.runs import read_run
from amago_like.runs.arena import EnvFlags
from amago_like.runs.estimation import NothingToEstimateError, estimate_from_logs
from amago_like.runs.resolution import Resolution, resolve
from amago_like.runs.seeds import choose_folders, describe_seeds, is_finished
from amago_like.runs.sizing import fit_auto_to_env, share_envs_evenly
from amago_like.settings import gin_state
from amago_like.settings.checks import Count, Size, checked
from amago_like.settings.config_files import bind, load_config
from amago_like.system.devices import DeviceChoice
from amago_like.system.files import PathLike, require_writable, write_json
from amago_like.system.processes import end_with_parent

_SHARE_FOR_THE_ESTIMATE = 0.2  # of a time limit, up to a minute


@dataclass(frozen=True)
class TrainRequest:
    """The flags of `amago-like train`, whose help explains them."""

    config: Sequence[PathLike] = ()
    env: EnvMaker | Sequence[EnvMaker] | None = None
    bind: Sequence[str] = ()
    run_dir: PathLike | None = None
    seed: int | None = None
    seeds: Sequence[int] | None = None
    resume: bool = False
    init_from: PathLike | None = None
    mode: Literal["both", "collect", "learn"] = "both"
    actors: int = 0
    ray: str | None = None
    max_minutes: float | None = None
    max_frames: int | None = None
    target_score: float | None = None
    device: DeviceChoice | None = None
    env_kwargs: Mapping[str, Any] | None = None
    data: PathLike | None = None
    collect: bool = False
    seats: Sequence[str] | None = None
    opponent: GivenPolicy | None = None
    settings: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        checked("--mode", self.mode, Literal["both", "collect", "learn"])
        checked("--max-frames", self.max_frames, Size | None)
        if checked("--actors", self.actors, Count) and self.mode == "collect":
            raise ConfigError("--actors starts a learner too, so it cannot go with --mode collect.")
        if self.ray is not None and (self.actors or self.mode != "both" or "RANK" in os.environ):
            raise ConfigError(
                "--ray starts every process itself: drop --actors, --mode or the launcher."
            )
        if checked("--device", self.device, DeviceChoice | None) in ("cpu", "cuda") and self.ray:
            raise ConfigError("Drop --device. On Ray, RayCluster.learner_gpus chooses the device.")
        if self.collect and (self.actors or self.ray or self.mode != "both"):
            raise ConfigError(
                "--collect learns from the logs before anything plays, so it cannot go with "
                "--actors, --mode or --ray. Use --collect first, and add those to a --resume."
            )
        if self.seeds is not None:
            self._check_seeds(self.seeds)

    def _check_seeds(self, seeds: Sequence[int]) -> None:
        if not seeds:
            raise ConfigError("--seeds needs at least one seed.")
        if self.seed is not None:
            raise ConfigError("--seed and --seeds cannot go together. Drop one.")
        if self.mode != "both":
            raise ConfigError(
                f"--seeds cannot go with --mode {self.mode}, since the other side would not "
                "follow from seed to seed. Use --actors N, or start each seed by itself."
            )
        for seed in seeds:
            if seeds.count(checked("A seed in --seeds", seed, Count)) > 1:
                raise ConfigError(f"--seeds has {seed} more than once. Give each seed once.")
        for binding in [*self.bind, *(f"{key} =" for key in self.settings or ())]:
            if match := re.search(r"\bExperiment\.(seed|run_name|ckpt_base_dir)\s*=", binding):
                raise ConfigError(
                    f"--seeds sets Experiment.{match[1]} for each run. Drop that --bind; "
                    "--run-dir says where the runs go."
                )


def launch(request: TrainRequest, started_at: float | None = None) -> list[RunFolder]:
    """Train as asked, and return the run folders. This replaces gin's bindings.

    Args:
        started_at: When the command began, by `time.monotonic`.
    """
    if request.seeds is not None:
        return _train_seeds(request, request.seeds)
    if request.resume and request.run_dir is not None:
        folder = RunFolder(os.path.expanduser(request.run_dir))
        seeds = sorted(path.name.removeprefix("seed-") for path in folder.path.glob("seed-*"))
        if seeds and not folder.holds_a_run():
            raise ConfigError(f"{folder.path} holds several seeds. Add --seeds {' '.join(seeds)}.")
    return [_train(request, started_at)]


def configure(request: TrainRequest) -> Resolution:
    """Make the request's settings gin's only bindings."""
    names = ("seed", "init_from", "max_minutes", "target_score", "device")
    options = {name: value for name in names if (value := getattr(request, name)) is not None}
    if request.max_frames is not None:
        options["budget"] = f"{request.max_frames} frames"
    if request.env is not None:
        options |= {"make_train_env": request.env, "make_val_env": None}
    if request.env_kwargs:
        options["env_kwargs"] = dict(request.env_kwargs)
    if request.data is not None:
        options["data_from"] = os.path.abspath(os.path.expanduser(request.data))
    if request.collect:
        options["collect_after_data"] = True
    if request.run_dir is not None:
        place = Path(os.path.abspath(os.path.expanduser(request.run_dir)))
        options |= {"ckpt_base_dir": str(place.parent), "run_name": place.name}
    if request.resume:
        options["resume"] = True
    flags = {f"Experiment.{name}": value for name, value in options.items()}
    if request.seats is not None:
        flags["Game.seats"] = list(request.seats)
    if request.opponent is not None:
        opponent = request.opponent
        if not callable(opponent) and os.path.isdir(opponent):
            opponent = os.path.abspath(opponent)  # so that a resume finds it from any folder
        flags["Game.opponent"] = opponent
    is_actor = request.mode == "collect"
    return resolve(request.config, flags, request.bind, request.settings or {}, is_actor)


def lock_folder(file: Path, folder: Path, cleanup: ExitStack) -> None:
    """Keep other processes out of `folder` until `cleanup` is closed."""
    try:
        lock = cleanup.enter_context(open(file, "w"))  # noqa: SIM115
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, no forked helper keeps it
    except (BlockingIOError, PermissionError) as error:
        raise ConfigError(f"Another process is training in {folder}. Stop it first.") from error
    except OSError as error:  # some network file systems have no locks
        warn(f"Cannot lock {folder} ({error}), so nothing keeps a second run out.")


def _scored_experiment(started_at: float | None = None) -> Experiment:
    experiment = Experiment()
    experiment.always_score = True
    experiment.started_at = started_at
    experiment.minutes_kept = _minutes_for_the_estimate
    return experiment


def _minutes_for_the_estimate(run: Experiment) -> float:
    share = _SHARE_FOR_THE_ESTIMATE if _held_out_folder(run) else 0.0
    return min(1.0, share * (run.max_minutes or 0))


def _build(request: TrainRequest, started_at: float | None = None) -> Experiment:
    experiment = _scored_experiment(started_at)
    if experiment.run_name is None and (request.resume or request.mode != "both"):
        flag = "--resume" if request.resume else f"--mode {request.mode}"
        raise ConfigError(f"{flag} needs to know the run's folder. Add --run-dir DIR.")
    return experiment


def _train_seeds(request: TrainRequest, seeds: Sequence[int]) -> list[RunFolder]:
    """Train each seed in turn. An error or a signal in one of them stops the rest."""
    configure(request)
    with _build(request) as plan:
        plan.check_options()
        folders = choose_folders(plan, seeds)
        console = Console(plan.verbose and plan.ranks.is_main)
        for place, (seed, folder) in enumerate(folders.items(), 1):
            heading = f"Seed {seed} ({place} of {len(folders)})"
            if plan.ranks.from_main(plan.ranks.is_main and is_finished(folder, plan)):
                console.say(f"{heading} is finished, and is skipped.")
            else:
                console.say(heading)
                _train(replace(request, seeds=None, seed=seed, run_dir=folder.path))
        if plan.ranks.is_main:
            console.say(describe_seeds(list(folders.values())))
    return list(folders.values())


def _train(request: TrainRequest, started_at: float | None = None) -> RunFolder:
    started_at = started_at or time.monotonic()
    recipe, remark = configure(request)
    with ExitStack() as cleanup:
        experiment = cleanup.enter_context(_build(request, started_at))
        is_online = experiment.collects  # a learner's role leaves the collecting to its actors
        if (request.actors or request.mode == "collect") and not is_online:
            raise ConfigError(
                f"This run of {experiment.agent_type.__name__} collects nothing, so it cannot have "
                "actors. Drop --actors or --mode collect."
            )
        if request.mode == "collect":
            experiment.take_role(Role.ACTOR)
        elif request.mode == "learn" or request.actors:
            experiment.take_role(Role.LEARNER)
        experiment.check_options()
        folder = experiment.folder
        if experiment.owns_folder:
            require_writable(folder.path)
            folder.refuse_foreign_files()
            folder.refuse_to_overwrite(experiment.resume)
            require_writable(folder.ckpts)
            lock_folder(folder.ckpts / "lock", folder.path, cleanup)
        if remark:
            Console(experiment.verbose and experiment.ranks.is_main).say(remark)
        share_envs_evenly(experiment)
        if recipe == "auto" and is_online and experiment.make_train_env is not None:
            fit_auto_to_env(experiment)
        if "TORCHELASTIC_RUN_ID" in os.environ:  # or a killed launcher would leave its ranks
            end_with_parent(cleanly=True)
        deadline = started_at + 60 * (experiment.max_minutes or math.inf)
        if request.ray is not None:
            source = gin_state.source_of("Experiment.run_name") or "default"
            bind("Experiment.run_name", experiment.run_name or folder.path.name, source)
            outcome = train_on_ray(request.ray, functools.partial(_scored_experiment, started_at))
            print_line(_describe_outcome(_with_estimate(outcome, experiment, deadline), folder))
            return folder
        gpus = experiment.actor_gpus
        actors = ActorGroup(request.actors, lambda: bool(experiment.stopper.request), gpus)
        experiment.run_backends = Backends(supervise=actors.replace_dead)
        experiment.start()
        if request.actors and experiment.ranks.is_main:
            act = functools.partial(_act, folder.path, experiment.run_seed)
            cleanup.enter_context(actors.running(act))
        experiment.learn()
        if experiment.process_role.follows:
            experiment.console.say(f"Stopped after {experiment.progress.frames.total():,} frames.")
            return folder
        if request.collect and not experiment.outcome["total_frames"]:
            warn("The run has ended before collecting anything. Resume it with a higher limit.")
        outcome = _with_estimate(experiment.outcome, experiment, deadline)
        if experiment.ranks.is_main:
            experiment.console.say(_describe_outcome(outcome, folder))
    return folder


def _held_out_folder(run: Experiment) -> Path | None:
    """Return where a run that has no env keeps the logged episodes that it does not train on."""
    if run.has_env or not isinstance(run.data, DiskTrajDataset):
        return None
    folder = Path(run.data.protected_path).with_name(HELD_OUT)
    return folder if any(folder.glob("from-*")) else None


def _with_estimate(outcome: Outcome, run: Experiment, deadline: float) -> Outcome:
    """Give a finished run that has no score an estimate from its held-out episodes."""
    held_out = _held_out_folder(run)
    is_due = outcome["score"] is None and outcome["stopped_by"] not in PAUSES
    if not (held_out and is_due) or "estimate" in outcome:
        return outcome
    run.ranks.barrier()  # until the final policy has been written
    flags = EnvFlags(settings={"Experiment.device": run.DEVICE.type})
    try:
        with gin_state.isolated():
            estimate = estimate_from_logs(run.folder.path, "latest", held_out, flags, deadline)
    except NothingToEstimateError as error:
        warn(str(error))
        return outcome
    outcome = outcome | {"estimate": estimate}
    if estimate["reliable"]:
        outcome |= {name: estimate[name] for name in ("score", "interval")}
    if run.owns_folder:
        write_json(run.folder.summary, outcome)
    return outcome


def _act(run_dir: Path, seed: int, bindings: Sequence[str]) -> None:
    """Collect in a child process, which has been handed its learner's settings."""
    load_config(bindings=bindings)
    with Experiment(ckpt_base_dir=run_dir.parent, run_name=run_dir.name, seed=seed) as actor:
        actor.take_role(Role.ACTOR)
        actor.learn()


def _describe_outcome(outcome: Outcome, folder: RunFolder) -> str:
    """Describe the end of a run. A summary that an earlier release wrote lacks some keys."""
    if outcome["stopped_by"] == "steps_per_run":
        return f"Paused after {outcome['gradient_steps']:,} updates. Go on with --resume."
    chart = describe_scores(outcome["final_evaluation"])
    lines = ["Averages over the final evaluation:", chart] if chart else []
    lines += [f"Finding: {one}" for one in findings(read_run(folder.path, folder.path.name))]
    lines += [describe_estimate(outcome["estimate"])] if "estimate" in outcome else []
    score = "no score" if outcome["score"] is None else f"score {outcome['score']:.4g}"
    seconds = outcome.get("wall_seconds", outcome["seconds"])
    done = (
        f"Done ({outcome['stopped_by']}): {score} after {seconds:.1f} seconds, "
        f"{outcome['total_frames']:,} frames and {outcome['gradient_steps']:,} updates."
    )
    if outcome.get("episodes"):
        sample = describe_sample(outcome["interval"], outcome["episodes"])
        way = ", sampled actions" if outcome["sampled_actions"] else ""
        done += f" Final evaluation: {sample}{way}."
    return "\n".join([*lines, f"{done} The run is in {folder.path}"])
