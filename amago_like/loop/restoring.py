"""Decides where a run starts: afresh, from a checkpoint, or from another run's weights."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

from amago_like.engine.callbacks.base import by_checkpoint_name
from amago_like.engine.checkpoints.as_trained import bind_implied, implied_by
from amago_like.engine.checkpoints.reading import Checkpoint, CheckpointReader
from amago_like.engine.checkpoints.transfer import start_from
from amago_like.engine.logging.summary import if_paused, noting_failure, summary_at
from amago_like.engine.run.folder import RunFolder
from amago_like.envs.exploration import FULLY_ANNEALED
from amago_like.errors import warn
from amago_like.settings.config_files import is_users
from amago_like.system.files import require_writable

if TYPE_CHECKING:
    from amago_like.experiment import Experiment


def open_folder(run: "Experiment", on_failure: ExitStack) -> Checkpoint | None:
    """Settle the run's folder, seed and start number. Return the checkpoint to resume from."""
    folder, ranks = run.folder, run.ranks
    if run.run_name is None:
        run.run_name = folder.path.name
    ranks.on_main(folder.refuse_foreign_files)
    require_writable(folder.path)
    on_failure.callback(run.close)
    on_failure.callback(setattr, run, "seed", run.seed)
    checkpoint = None
    if run.resume and not run.process_role.follows:
        if run.owns_folder:
            on_failure.enter_context(noting_failure(folder, if_paused))
        checkpoint = CheckpointReader(folder, ranks).newest()
    run.seed_was_given = run.seed is not None
    run.seed = checkpoint.seed if checkpoint and not run.seed_was_given else run.run_seed
    if ranks.is_main:
        run.start_number = folder.claim_start_number()
        on_failure.callback(folder.release_start_number, run.start_number)
    run.start_number = ranks.from_main(run.start_number)
    bind_implied(ranks.on_main(lambda: implied_by(folder, run.init_from)))
    return checkpoint


def load_first_weights(run: "Experiment", checkpoint: Checkpoint | None) -> None:
    """Resume from the checkpoint, or else take the weights of `init_from`."""
    if run.resume and not run.process_role.follows:
        _resume(run, checkpoint)
    run.resumed = checkpoint is not None
    if run.init_from is None or run.resumed:
        return
    fitting = start_from(run, run.policy, run.blueprint, RunFolder(run.init_from))
    if fitting is not None:
        run.load_checkpoint_from_path(fitting, False)
    # A trained policy explores at the final rate, unless the user has set the first one.
    first_rates = ("EpsilonGreedy.eps_start", "BilevelEpsilonGreedy.eps_start_start")
    if not any(map(is_users, first_rates)):
        run.progress.steps_per_env = FULLY_ANNEALED
        run.train_envs.set_exploration_steps(FULLY_ANNEALED)


def restore(run: "Experiment", checkpoint: Checkpoint) -> None:
    """Load a checkpoint into the run's parts, and warn of settings that have changed since."""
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


def _resume(run: "Experiment", newest: Checkpoint | None) -> None:
    """Bring the run and its folder back to the checkpoint. Without one, the folder starts anew."""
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
