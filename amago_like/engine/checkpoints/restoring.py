"""Puts a newly built `Experiment` where a checkpoint, or another run's weights, left off."""

from pathlib import Path
from typing import Any

from amago_like.engine.checkpoints.weights import EXPORTED_WEIGHTS
from amago_like.engine.logging.reporting import SUMMARY_VERSION
from amago_like.engine.run.folder import RunFolder
from amago_like.errors import FormatError, warn
from amago_like.files import check_version, read_json

__all__: list[str] = []


def named_callbacks(run: Any) -> dict[str, Any]:
    """By their names in a checkpoint, which adding a callback of another class leaves alone."""
    kinds = [type(callback).__name__ for callback in run.callbacks]
    numbered = (f"callback {kinds[:index].count(kind)} {kind}" for index, kind in enumerate(kinds))
    return dict(zip(numbered, run.callbacks, strict=True))


def restore_if_asked(run: Any) -> None:
    newest = None
    if run.resume and not run.is_actor:
        if newest := run.checkpointer.read_newest():
            restore(run, *newest)
            run.resumed = True
            run.console.say(f"Resuming from {newest[0]}, at epoch {run.epoch}.")
            # A better policy may have been found after that checkpoint was written.
            run.progress.best_score = max(run.progress.best_score, run.checkpointer.best_score())
        if run.ranks.is_main:
            run.checkpointer.remove_leftovers()
        if outcome := _summary_of_this_point(run):  # its closing evaluation is of these weights
            run.tracker.load_state_dict({"bytes": outcome["metrics_bytes"]})
        run.tracker.set_aside_lost_rows()
    if run.init_from is not None and newest is None:
        source = Path(run.init_from)
        exported = source / EXPORTED_WEIGHTS
        path = next(filter(Path.is_file, (source, exported)), RunFolder(source).newest_weights())
        run.load_checkpoint_from_path(path or source, is_accelerate_state=False)


def restore(run: Any, source: Path, state: dict[str, Any]) -> None:
    changes = run.checkpointer.restore(state, source)
    if not run.seed_was_given:
        run.seed = state["seed"]
    elif run.seed != state["seed"]:
        changes.append(f"Experiment.seed: {state['seed']} -> {run.seed}")
    if changes and run.ranks.is_main:
        warn("Settings have changed since the checkpoint:\n  " + "\n  ".join(changes))
    run.pacing.count_only_later_files()
    run.train_envs.set_exploration_steps(run.progress.steps_per_env)
    run.policy.on_checkpoint_loaded(is_resume=True)
    for name, callback in named_callbacks(run).items():
        if name not in state["parts"]:
            callback.on_new_weights(run)


def _summary_of_this_point(run: Any) -> dict[str, Any] | None:
    """The summary, if the run was resumed exactly where it wrote that."""
    if not (run.resumed and run.ranks.is_main and run.folder.summary.exists()):
        return None
    try:
        outcome, progress = read_json(run.folder.summary), run.progress
    except FormatError as error:
        warn(f"{error} It will be replaced.")
        return None
    check_version(run.folder.summary, outcome.get("format_version"), SUMMARY_VERSION)
    saved = [outcome.get(name) for name in ("epochs", "gradient_steps", "total_frames")]
    here = [progress.next_epoch, progress.updates, progress.frames.total()]
    return outcome if saved == here else None


def finished_outcome(run: Any) -> dict[str, Any] | None:
    """The summary of a run that was resumed at its end, with no more asked of it than before."""
    if (outcome := _summary_of_this_point(run)) is None:
        return None
    if outcome["stopped_by"] == "target_score":
        over = run.target_score is not None and run.target_score <= outcome["target_score"]
    else:
        over = outcome["stopped_by"] in ("epochs", "budget") and run.stopper.finished
    return outcome if over else None
