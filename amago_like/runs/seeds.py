"""What `train --seeds` needs: a folder for each seed, which are finished, and their mean score."""

import shlex
import statistics
from collections.abc import Sequence

from amago_like.engine.run.folder import RunFolder
from amago_like.errors import ConfigError
from amago_like.experiment import Experiment
from amago_like.loading import DiskTrajDataset, MixtureOfDatasets
from amago_like.report.runs import read_run
from amago_like.report.text import describe_interval
from amago_like.runs.resolution import LIMITS
from amago_like.settings.gin_state import bound
from amago_like.system.files import PathLike
from amago_like.system.intervals import interval_of_mean


def choose_folders(plan: Experiment, seeds: Sequence[int]) -> dict[int, RunFolder]:
    """Return a folder for each seed inside the plan's, and check all before the first trains."""
    parent = plan.folder
    folders = {seed: RunFolder(parent.path / f"seed-{seed}") for seed in seeds}
    if plan.ranks.is_main:
        if parent.holds_a_run():
            raise ConfigError(
                f"{parent.path} holds a single run, so seeds cannot go in it. Choose another "
                "--run-dir."
            )
        for folder in folders.values():
            folder.refuse_to_overwrite(plan.resume)
    if plan.collects and len(seeds) > 1 and (shared := _shared_buffer(plan)):
        raise ConfigError(
            f"Every seed would collect into {shared}, and learn from the others' episodes. Leave "
            "the dataset's folder unset, or start each seed by itself with a folder of its own."
        )
    return folders


def _shared_buffer(plan: Experiment) -> PathLike | None:
    """Return the buffer's folder if the settings fix it, so that it is the same for every seed."""
    if plan.dataset is None and "dset_name" not in bound(DiskTrajDataset):
        return None
    on_disk = isinstance(plan.data, DiskTrajDataset | MixtureOfDatasets)
    return plan.data.save_new_trajs_to if on_disk else None


def is_finished(folder: RunFolder, plan: Experiment) -> bool:
    """Whether the run stopped at a limit that still stands. A resume would renew `max_minutes`."""
    run = read_run(folder.path, folder.path.name)
    if run.stopped_by is None or run.stopped_by not in LIMITS:
        return False
    return run.settings.get(f"Experiment.{run.stopped_by}") == repr(getattr(plan, run.stopped_by))


def describe_seeds(folders: list[RunFolder]) -> str:
    """Give the mean score of the seeds with its interval, and the command that charts them."""
    runs = [read_run(folder.path, folder.path.name) for folder in folders]
    scores = [run.final_score for run in runs if run.final_score is not None]
    chart = f"To chart the runs: amago-like report {shlex.quote(str(folders[0].path.parent))}"
    interval = interval_of_mean([scores])
    if interval is None:
        return chart
    mean = statistics.fmean(scores)
    score = f"{mean:.4g} {describe_interval(mean, interval)}"
    return f"Score over {len(scores)} seeds: {score} (95% interval).\n{chart}"
