"""Callbacks that upload checkpoints. A failed upload gives a warning, and never stops training.

The Hub's own `CommitScheduler` does not fit. It is meant for files that only grow, it keeps the
process from exiting while a request hangs, and it squashes commits that others have made.
"""

import math
import secrets
import shutil
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from amago_like.engine.callbacks.base import Callback
from amago_like.engine.checkpoints.weights import write_export
from amago_like.errors import ConfigError, import_extra, warn
from amago_like.settings import NonNegative, Size, configurable
from amago_like.system.files import write_text

if TYPE_CHECKING:
    from amago_like.experiment import Experiment


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


class _Copy(NamedTuple):
    """A copy of a checkpoint's folder, with the exported policy added."""

    folder: Path
    epoch: int


class _Upload(Callback):
    """Sends copies of checkpoints from a thread.

    A checkpoint that cannot be sent at once waits for the run's end, unless a newer one comes.
    """

    at_end = reads_checkpoints = True

    def __init__(self, destination: str, patience_seconds: float) -> None:
        super().__init__(every=0)
        self.destination = destination
        self._patience_seconds = patience_seconds
        self._waiting: _Copy | None = None
        self._sender: threading.Thread | None = None
        self._gave_up = False

    def _send(self, folder: Path, epoch: int) -> None:
        raise NotImplementedError

    def _is_due(self) -> bool:
        """Return whether a checkpoint may be sent now. The run's last one is always sent."""
        raise NotImplementedError

    def _warn_of_failure(self, epoch: int, error: Exception) -> None:
        cause = _first_line(error)
        warn(f"The checkpoint of epoch {epoch} was not sent to {self.destination}: {cause}")

    def prepare(self, experiment: "Experiment") -> None:
        self._copies = experiment.folder.ckpts.absolute() / "uploads"
        if experiment.owns_folder and self._copies.exists():
            shutil.rmtree(self._copies)  # a start that was killed has left them

    def after_checkpoint(self, experiment: "Experiment", folder: Path) -> None:
        if not experiment.owns_folder:
            return
        # The checkpoint itself may be replaced or pruned before it is sent.
        copy = _Copy(self._copies / f"checkpoint-{secrets.token_hex(4)}", experiment.progress.epoch)
        try:
            shutil.copytree(folder, copy.folder)
            write_export(copy.folder, experiment.policy, experiment.blueprint)
        except (OSError, RuntimeError, ConfigError) as error:
            self._warn_of_failure(copy.epoch, error)
            shutil.rmtree(copy.folder, ignore_errors=True)
            return
        if self._waiting is not None:
            shutil.rmtree(self._waiting.folder)
        self._waiting, self._gave_up = copy, False
        if self._is_due() and not self._is_sending():
            self._send_waiting()

    def _is_sending(self) -> bool:
        return self._sender is not None and self._sender.is_alive()

    def _send_waiting(self) -> None:
        """Start a thread that sends the waiting copy, once any earlier upload has ended."""
        copy, earlier = self._waiting, self._sender
        if copy is None:
            return

        def send() -> None:
            if earlier is not None:
                earlier.join()
            try:
                self._send(copy.folder, copy.epoch)
            except Exception as error:  # noqa: BLE001 - the clients raise errors of many kinds
                self._warn_of_failure(copy.epoch, error)
            if copy.folder.exists():
                shutil.rmtree(copy.folder)

        self._waiting, self._sender = None, threading.Thread(target=send, daemon=True)
        self._sender.start()

    def __call__(self, experiment: "Experiment") -> None:
        self.close()  # at the run's end, since a script may never close its experiment

    def close(self) -> None:
        """Send the last checkpoint, and wait for it for up to `patience_seconds`."""
        self._send_waiting()
        if self._sender is not None and not self._gave_up:
            self._sender.join(self._patience_seconds)
            self._gave_up = self._is_sending()
            if self._gave_up:
                warn(f"Gave up waiting for an upload to {self.destination}.")


@configurable("engine")
class WandbUpload(_Upload):
    """Sends checkpoints as versions of the run's model artifact, with the alias `epoch-N`.

    Offline, only the last is kept, since its files must be kept until `wandb sync`.

    Args:
        patience_seconds: How long the end of the run waits for the last upload.
    """

    only_observes = True

    def __init__(self, patience_seconds: NonNegative = 300) -> None:
        super().__init__("wandb", patience_seconds)

    def prepare(self, experiment: "Experiment") -> None:
        if experiment.owns_folder and not experiment.log_to_wandb:
            raise ConfigError("WandbUpload needs Experiment.log_to_wandb = True.")
        super().prepare(experiment)
        self._tracker = experiment.tracker

    def _is_due(self) -> bool:
        wandb_run = self._tracker.wandb_run
        return wandb_run is None or not wandb_run.offline

    def _send(self, folder: Path, epoch: int) -> None:
        import wandb

        wandb_run = self._tracker.wandb_run
        if wandb_run is None:
            raise ConfigError("its run has been finished")
        if wandb_run.disabled:
            return
        if wandb_run.offline:
            folder = Path(shutil.move(folder, Path(wandb_run.dir).absolute().parent))
        artifact = wandb.Artifact(f"checkpoint-{wandb_run.id}", "model", metadata={"epoch": epoch})
        # By default wandb would stage a copy under the home folder, and cache another for good.
        artifact.add_dir(str(folder), skip_cache=True, policy="immutable")
        wandb_run.log_artifact(artifact, aliases=["latest", f"epoch-{epoch}"])
        if not wandb_run.offline:
            artifact.wait()  # so far it is only queued


@configurable("engine")
class HubUpload(_Upload):
    """Sends checkpoints as commits to a model repository on the Hugging Face Hub.

    The token is that of `hf auth login` or `HF_TOKEN`. It is no setting, since those are saved.

    Args:
        repo_id: The repository, as "user/name". It is created if need be.
        private: Whether a newly created repository is private.
        endpoint: The address of another hub.
        patience_seconds: How long the end of the run waits for the last upload.
        seconds_between: The least time between uploads. The last checkpoint is always sent.
        max_commits: Beyond this many of the run's commits, they are squashed into one. If the
            repository has other history, `seconds_between` doubles instead. None keeps all.
    """

    only_observes = True

    def __init__(
        self,
        repo_id: str,
        private: bool = True,
        endpoint: str | None = None,
        patience_seconds: NonNegative = 300,
        seconds_between: NonNegative = 1800,
        max_commits: Size | None = 10,
    ) -> None:
        super().__init__(f"the Hub repository {repo_id}", patience_seconds)
        self.repo_id, self.private, self.endpoint = repo_id, private, endpoint
        self.max_commits = max_commits
        self._seconds_between = seconds_between
        self._sent_at = -math.inf

    def prepare(self, experiment: "Experiment") -> None:
        self._hub = import_extra("huggingface_hub", "hub")
        try:
            import_extra("huggingface_hub.utils", "hub").validate_repo_id(self.repo_id)
        except ValueError as error:
            raise ConfigError(f"HubUpload.repo_id: {error}") from error
        super().prepare(experiment)
        if experiment.owns_folder:  # the mark by which a resumed run knows its own commits
            id_file = experiment.folder.ckpts / "hub_id.txt"
            if not (experiment.resume and id_file.exists()):
                write_text(id_file, secrets.token_hex(4))
            self._mark = f"(run {id_file.read_text()})"

    def _is_due(self) -> bool:
        return time.monotonic() - self._sent_at >= self._seconds_between

    def _send(self, folder: Path, epoch: int) -> None:
        self._sent_at = time.monotonic()
        client = self._hub.HfApi(endpoint=self.endpoint)
        repo = client.create_repo(self.repo_id, private=self.private, exist_ok=True).repo_id
        files = [self._hub.CommitOperationAdd(path.name, path) for path in sorted(folder.iterdir())]
        title = f"Checkpoint of epoch {epoch} {self._mark}"
        client.create_commit(repo, files, commit_message=title)
        try:
            self._squash_history(client, repo, title)
        except Exception as error:  # noqa: BLE001 - the checkpoint itself has arrived
            warn(f"The history of {self.destination} was not shortened: {_first_line(error)}")

    def _squash_history(self, client: Any, repo: str, title: str) -> None:
        """Squash the commits if there are too many, but never any history that others made."""
        if self.max_commits is None:
            return
        commits = client.list_repo_commits(repo)  # newest first
        others = [commit for commit in commits if not commit.title.endswith(self._mark)]
        if len(commits) - len(others) <= self.max_commits:
            return
        if others == commits[-1:]:  # the Hub starts each new repository with a commit of no content
            names = client.list_repo_files(repo, revision=others[0].commit_id)
            others = others if set(names) - {".gitattributes"} else []
        refs = client.list_repo_refs(repo)
        if not (others or refs.tags or refs.branches[1:]):
            client.super_squash_history(repo, commit_message=title)
            return
        self._seconds_between *= 2
        warn(
            f"There are commits, tags or branches in {self.destination} that this run did not "
            f"make, so its history is kept, and uploads slow to one in {self._seconds_between:g} "
            "seconds. Set HubUpload.max_commits = None to keep their rate."
        )
