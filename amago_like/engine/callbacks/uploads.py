"""Sending checkpoints elsewhere. A failed upload is reported, and never stops training."""

import math
import secrets
import shutil
import tempfile
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from amago_like.engine.callbacks.base import Callback
from amago_like.engine.checkpoints.weights import write_export
from amago_like.errors import ConfigError, import_extra, warn
from amago_like.files import write_text
from amago_like.settings import NonNegative, Size, configurable

if TYPE_CHECKING:
    from amago_like.experiment import Experiment

__all__ = ["HubUpload", "WandbUpload"]


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


class _Upload(Callback):
    """Sends a checkpoint's folder, with the exported policy added, from a thread.

    If checkpoints come faster than they can or may be sent, only the newest waits its turn.
    """

    destination, reads_checkpoints, at_end = "", True, True

    def __init__(self, patience_seconds: float, seconds_between: float = 0) -> None:
        super().__init__(every=0)
        self._patience_seconds, self._seconds_between = patience_seconds, seconds_between
        self._lock = threading.Lock()
        self._waiting: tuple[Path, int] | None = None
        self._sender: threading.Thread | None = None
        self._sent_at, self._is_last, self._gave_up = -math.inf, False, False

    def _send(self, folder: Path, epoch: int) -> None:
        raise NotImplementedError

    def _is_due(self) -> bool:
        return time.monotonic() - self._sent_at >= self._seconds_between

    def _report(self, epoch: int, error: Exception) -> None:
        cause = _first_line(error)
        warn(f"The checkpoint of epoch {epoch} was not sent to {self.destination}: {cause}")

    def prepare(self, experiment: "Experiment") -> None:
        if experiment.owns_folder and (left := experiment.folder.ckpts / "uploads").exists():
            shutil.rmtree(left)  # the copies of a start that was killed

    def after_checkpoint(self, experiment: "Experiment", folder: Path) -> None:
        if not experiment.owns_folder:
            return
        staged = None
        try:  # a copy, because the checkpoint may be replaced or pruned before it is sent
            (copies := experiment.folder.ckpts.absolute() / "uploads").mkdir(exist_ok=True)
            staged = Path(tempfile.mkdtemp(prefix="checkpoint-", dir=copies))
            shutil.copytree(folder, staged, dirs_exist_ok=True)
            write_export(staged, experiment.policy, experiment.blueprint)
        except (OSError, RuntimeError, ConfigError) as error:
            self._report(experiment.progress.epoch, error)
            if staged is not None:
                shutil.rmtree(staged)
            return
        with self._lock:
            if self._waiting is not None:
                shutil.rmtree(self._waiting[0])
            self._waiting, self._gave_up = (staged, experiment.progress.epoch), False
        self._wake(is_last=False)

    def _wake(self, is_last: bool) -> None:
        with self._lock:
            self._is_last = is_last
            if self._sender is None and self._waiting is not None:
                self._sender = threading.Thread(target=self._send_all, daemon=True)
                self._sender.start()

    def _send_all(self) -> None:
        while True:
            with self._lock:
                if (job := self._waiting) is None or not (self._is_last or self._is_due()):
                    self._sender = None
                    return
                self._waiting, self._sent_at = None, time.monotonic()
            try:
                self._send(*job)
            except Exception as error:  # noqa: BLE001 - the clients raise errors of many kinds
                self._report(job[1], error)
            finally:
                if job[0].exists():
                    shutil.rmtree(job[0])

    def _send_last(self) -> None:
        self._wake(is_last=True)
        if (sender := self._sender) is not None and not self._gave_up:
            sender.join(self._patience_seconds)
            if sender.is_alive():
                self._gave_up = True
                warn(f"Gave up waiting for an upload to {self.destination}.")

    def __call__(self, experiment: "Experiment") -> None:
        """At the run's end, since a script may never close its experiment."""
        self._send_last()

    def close(self) -> None:
        self._send_last()


@configurable("engine")
class WandbUpload(_Upload):
    """Each checkpoint becomes a version of the run's model artifact, with the alias `epoch-N`.

    Offline only the last does, since its files must be kept until `wandb sync`.

    Args:
        patience_seconds: How long the end of the run waits for the last upload.
    """

    only_observes = True
    destination = "wandb"

    def __init__(self, patience_seconds: NonNegative = 300) -> None:
        super().__init__(patience_seconds)

    def prepare(self, experiment: "Experiment") -> None:
        if experiment.owns_folder and not experiment.log_to_wandb:
            raise ConfigError("WandbUpload needs Experiment.log_to_wandb = True.")
        super().prepare(experiment)
        self._tracker = experiment.tracker

    def _is_due(self) -> bool:
        return (wandb_run := self._tracker.wandb_run) is None or not wandb_run.offline

    def _send(self, folder: Path, epoch: int) -> None:
        import wandb

        if (wandb_run := self._tracker.wandb_run) is None:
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
    """Checkpoints become commits to a model repository on the Hugging Face Hub.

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
        super().__init__(patience_seconds, seconds_between)
        self.repo_id, self.private, self.endpoint = repo_id, private, endpoint
        self.max_commits, self.destination = max_commits, f"the Hub repository {repo_id}"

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

    def _send(self, folder: Path, epoch: int) -> None:
        client = self._hub.HfApi(endpoint=self.endpoint)
        repo = client.create_repo(self.repo_id, private=self.private, exist_ok=True).repo_id
        files = [self._hub.CommitOperationAdd(path.name, path) for path in sorted(folder.iterdir())]
        title = f"Checkpoint of epoch {epoch} {self._mark}"
        client.create_commit(repo, files, commit_message=title)
        try:
            self._bound_history(client, repo, title)
        except Exception as error:  # noqa: BLE001 - the checkpoint itself has arrived
            warn(f"The history of {self.destination} was not shortened: {_first_line(error)}")

    def _bound_history(self, client: Any, repo: str, title: str) -> None:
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
