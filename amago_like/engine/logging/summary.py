"""Summarizes a run: at start-up, after each epoch, and in summary.json."""

import functools
import importlib.metadata
import math
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from termcolor import colored
from tqdm import tqdm

from amago_like.agent import BaseAgent
from amago_like.engine.acting.evaluation import Evaluator
from amago_like.engine.run.folder import RunFolder
from amago_like.engine.run.schedule import Progress
from amago_like.engine.run.setup import RunSetup
from amago_like.engine.run.stopping import Stopper
from amago_like.envs import EnvPool
from amago_like.errors import FormatError, RunError, warn
from amago_like.system.files import NewerFormatError, check_version, read_json, write_json
from amago_like.system.hardware import peak_memory_mb
from amago_like.system.intervals import interval_of_mean
from amago_like.system.redaction import redact
from amago_like.system.version import __version__

SUMMARY_VERSION = 1
PAUSES, FAILED = ("SIGINT", "SIGTERM", "steps_per_run"), "error"
Outcome = dict[str, Any]
_REQUIRED_FIELDS: dict[str, Any] = {
    **dict.fromkeys(["score", "target_score"], int | float | None),
    "stopped_by": str | None,
    "metrics_bytes": int,
    "final_evaluation": dict,
    "seconds": int | float,
}


def describe_run(run: RunSetup, agent: BaseAgent, env_summary: str, speed: list[str]) -> str:
    """Return the lines that a run prints as it starts."""
    batch = run.data.describe_batch(run.size_of_batches)
    batches = f"{run.train_batches_per_epoch * run.learns:,} batches of {batch}"
    if run.paces_training:
        batches = f"batches of {batch}, to replay {run.train_ratio:g} steps for each new one"
    steps = run.train_timesteps_per_epoch if run.collects else 0
    precision = run.precision
    lines = {
        "Run": f"{run.folder.path} (seed {run.seed})",
        "Envs": env_summary,
        "Agent": f"{agent.describe()}; {agent.parameter_count:,} parameters; "
        f"context {agent.context:,}",
        "Replay": run.data.get_description(),
        "Space": _describe_space(run, agent),
        "Epoch": f"{steps:,} steps per env, then {batches}",
        "Device": f"{run.ranks.count} x {run.DEVICE.type}, mixed precision: {precision}",
    }
    if speed:
        lines["Speed"] = "; ".join(speed)
    return "\n".join(f"{colored(f'{name:<7}', attrs=['bold'])}{v}" for name, v in lines.items())


def _describe_space(run: RunSetup, agent: BaseAgent) -> str:
    leaves: list[Any] = [agent.rl2_space, *agent.obs_space.values()]
    step = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)
    epoch = step * run.train_timesteps_per_epoch * run.parallel_actors * run.collects
    batch = step * run.size_of_batches.timesteps_at_most(run.max_seq_len)
    text = f"{_bytes(step)} a step, {_bytes(epoch)} an epoch, {_bytes(batch)} a batch"
    limits = run.data.space_limits()
    if limits:
        memory, disk = map(_bytes, limits)
        text += f"; replay takes at most {memory} of memory and {disk} of disk"
    return text


def _bytes(count: float) -> str:
    return re.sub(r"\.0+B", "B", tqdm.format_sizeof(count, "B"))


def describe_envs(envs: EnvPool, mode: str) -> str:
    names = sorted(set(envs.env_names))
    shown = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
    return f"{envs.num_envs} x {shown} ({mode}); actions: {envs.shape.action_space}"


def time_metrics(progress: Progress, device: torch.device) -> dict[str, float]:
    """Return the seconds of each activity since the run began, its rate and its peak memory."""
    clock = progress.clock
    metrics = {f"{name} (seconds)": value for name, value in clock.by_activity.items()}
    metrics["Frames per Second"] = progress.frames.total() / max(clock.seconds, 1e-9)
    metrics["Peak Memory (MB)"] = peak_memory_mb()
    if device.type == "cuda":
        metrics["Peak GPU Memory (MB)"] = torch.cuda.max_memory_allocated(device) / 1e6
    return metrics


@functools.cache
def _versions() -> dict[str, str]:
    packages = ("torch", "accelerate", "gymnasium", "numpy", "gin-config")
    ours = {"python": platform.python_version(), "amago_like": __version__}
    return ours | {name: importlib.metadata.version(name) for name in packages}


def _position(progress: Progress) -> dict[str, int]:
    frames, updates = progress.frames.total(), progress.updates
    return {"total_frames": frames, "gradient_steps": updates, "epochs": progress.next_epoch}


def summarize_run(
    run: RunSetup,
    stopper: Stopper,
    evaluator: Evaluator,
    final_metrics: dict[str, float],
    metrics_bytes: int,
) -> Outcome:
    """Return the contents of summary.json."""
    score = evaluator.final_score(final_metrics)
    episodes = int(final_metrics.get("Episodes", 0))
    groups = [scores for scores in evaluator.final_scores.values() if scores]
    return {
        "format_version": SUMMARY_VERSION,
        "score": score,
        "interval": interval_of_mean(groups) if episodes and groups else None,
        "episodes": episodes,
        "sampled_actions": evaluator.samples_actions,
        "longest_episode": run.progress.longest_episode if run.collects else None,
        "seconds": run.progress.clock.seconds,
        "wall_seconds": stopper.elapsed,
        **_position(run.progress),
        "stopped_by": stopper.reason,
        "target_score": run.target_score,
        "metrics_bytes": metrics_bytes,
        "world_size": run.ranks.count,
        "seed": run.seed,
        "device": run.DEVICE.type,
        "graphed_share": run.progress.graphed_batches / max(1, run.progress.batches),
        "seconds_by_activity": dict(run.progress.clock.by_activity),
        "final_evaluation": final_metrics,
        "versions": _versions(),
    }


def _read_summary(folder: RunFolder) -> Outcome | None:
    if not folder.summary.exists():
        return None
    try:
        outcome = read_json(folder.summary)
        check_version(folder.summary, outcome.get("format_version"), SUMMARY_VERSION)
        for name, kind in _REQUIRED_FIELDS.items():
            if name not in outcome or not isinstance(outcome[name], kind):
                raise FormatError(f"{folder.summary} is damaged: it has no sound '{name}'.")
    except NewerFormatError:
        raise
    except FormatError as error:
        warn(f"{error} It will be replaced.")
        return None
    return outcome


def summary_at(progress: Progress, folder: RunFolder) -> Outcome | None:
    """Return the saved summary, if it was written at exactly this point of the run."""
    outcome = _read_summary(folder)
    return outcome if outcome and _position(progress).items() <= outcome.items() else None


@contextmanager
def noting_failure(
    folder: RunFolder, outcome: Callable[[RunFolder], Outcome | None]
) -> Iterator[None]:
    """If the block fails, write its error into summary.json, unless `outcome` returns None."""
    try:
        yield
    except Exception as error:
        known = outcome(folder)
        if known is not None:
            said = redact(f"{type(error).__name__}: {error}".strip())
            folder.summary.unlink(missing_ok=True)  # first, since the disk may be full
            with suppress(RunError):  # the error that is raised says more
                write_json(folder.summary, known | {"stopped_by": FAILED, "error": said})
        raise


def if_paused(folder: RunFolder) -> Outcome | None:
    """Return the summary if the run is paused. A failed start may replace only such a summary."""
    with suppress(FormatError):
        outcome = _read_summary(folder)
        if outcome and outcome["stopped_by"] in PAUSES:
            return outcome
    return None


def still_finished(outcome: Outcome, stopper: Stopper, target_score: float | None) -> bool:
    """Return whether the run ended at a limit, and that limit has not been raised since."""
    if outcome["stopped_by"] == "target_score":
        return target_score is not None and target_score <= outcome["target_score"]
    return outcome["stopped_by"] in ("epochs", "budget") and stopper.finished
