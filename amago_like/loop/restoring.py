"""Puts a newly built run where a checkpoint left off."""

from typing import TYPE_CHECKING

from amago_like.engine.callbacks.base import by_checkpoint_name
from amago_like.engine.checkpoints.reading import Checkpoint, CheckpointReader
from amago_like.engine.logging.summary import summary_at
from amago_like.errors import warn

if TYPE_CHECKING:
    from amago_like.experiment import Experiment


def restore(run: "Experiment", checkpoint: Checkpoint) -> None:
    changes = run.checkpointer.restore(checkpoint)
    if not run.seed_was_given:
        run.seed = checkpoint.seed
    elif run.seed != checkpoint.seed:
        changes.append(f"Experiment.seed: {checkpoint.seed} -> {run.seed}")
    if changes and run.ranks.is_main:
        warn("Settings have changed since the checkpoint:\n  " + "\n  ".join(changes))
    run.pacing.count_only_later_files()
    run.train_envs.set_exploration_steps(run.progress.steps_per_env)
    run.policy.on_checkpoint_loaded(is_resume=True)
    for name, callback in by_checkpoint_name(run.callbacks).items():
        if name not in checkpoint.parts:
            callback.on_new_weights(run)


def resume(run: "Experiment", newest: Checkpoint | None) -> None:
    """Restore it, and bring the run folder back to that point. None starts the folder afresh."""
    progress = run.progress
    if newest is not None:
        restore(run, newest)
        run.console.say(f"Resuming from {newest.place}, at epoch {progress.epoch}.")
        # A better policy may have been found after that checkpoint was written.
        on_disk = CheckpointReader(run.folder, run.ranks).best_score()
        progress.best_score = max(progress.best_score, on_disk)
    run.data.make_room()  # before any write, since a full disk may be why the run stopped
    if not run.owns_folder:
        return
    if progress.frames.total() and progress.batches:
        run.data.on_resume()
    run.checkpointer.remove_leftovers()
    run.checkpointer.prune(progress.epoch if newest and newest.place != run.folder.best else -1)
    if newest is None or newest.place == run.folder.best:
        _keep_later_policies(run, newest is not None)
    if newest is not None and (outcome := summary_at(progress, run.folder)):
        # Its closing evaluation is of these weights, so those rows stay.
        run.tracker.load_state_dict({"bytes": outcome["metrics_bytes"]})
    run.tracker.set_aside_lost_rows()


def _keep_later_policies(run: "Experiment", from_best: bool) -> None:
    if run.folder.has_trained():
        kept = run.folder.keep_policies(run.start_number, run.progress.epoch if from_best else -1)
        fate = "goes on from the best one" if from_best else "starts over"
        warn(
            f"{run.folder.states} has no whole checkpoint, so the run {fate}. The policies that "
            f"it will replace are kept in {kept}."
        )
