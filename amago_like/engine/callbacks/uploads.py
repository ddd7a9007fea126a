"""Sending checkpoints elsewhere. A failed upload is reported, and never stops training."""

import shutil
import tempfile
import threading
from pathlib import Path

from amago_like.engine.callbacks.base import Callback, CallbackHost
from amago_like.engine.checkpoints.weights import write_export
from amago_like.errors import ConfigError, import_extra, warn
from amago_like.settings import NonNegative, configurable

__all__ = ["HubUpload", "WandbUpload"]


class _Upload(Callback):
    """Sends a checkpoint's folder, with the exported policy added, from a thread.

    If checkpoints come faster than they can be sent, only the newest waits its turn.
    """

    destination, reads_checkpoints = "", True

    def __init__(self, patience_seconds: float) -> None:
        super().__init__(every=0)
        self._patience_seconds = patience_seconds
        self._lock = threading.Lock()
        self._waiting: tuple[Path, int] | None = None
        self._sender: threading.Thread | None = None

    def _send(self, folder: Path, epoch: int) -> None:
        raise NotImplementedError

    def _report(self, epoch: int, error: Exception) -> None:
        cause = str(error).strip().partition("\n")[0]
        warn(f"The checkpoint of epoch {epoch} was not sent to {self.destination}: {cause}")

    def after_checkpoint(self, experiment: CallbackHost, folder: Path) -> None:
        if not experiment.owns_folder:
            return
        staged = None
        try:  # a copy, because the checkpoint may be replaced or pruned before it is sent
            staged = Path(tempfile.mkdtemp(prefix="amago-like-upload-"))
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
            self._waiting = staged, experiment.progress.epoch
            if self._sender is None:
                self._sender = threading.Thread(target=self._send_all, daemon=True)
                self._sender.start()

    def _send_all(self) -> None:
        while True:
            with self._lock:
                job, self._waiting = self._waiting, None
                if job is None:
                    self._sender = None
                    return
            try:
                self._send(*job)
            except Exception as error:  # noqa: BLE001 - the clients raise errors of many kinds
                self._report(job[1], error)
            finally:
                shutil.rmtree(job[0])

    def close(self) -> None:
        if (sender := self._sender) is not None:
            sender.join(self._patience_seconds)
            if sender.is_alive():
                warn(f"Gave up waiting for an upload to {self.destination}.")


@configurable("engine")
class WandbUpload(_Upload):
    """Each checkpoint becomes a version of the run's model artifact, with the alias `epoch-N`.

    Args:
        patience_seconds: How long closing the experiment waits for the last upload.
    """

    only_observes = True
    destination = "wandb"

    def __init__(self, patience_seconds: NonNegative = 300) -> None:
        super().__init__(patience_seconds)

    def prepare(self, experiment: CallbackHost) -> None:
        if experiment.owns_folder and not experiment.log_to_wandb:
            raise ConfigError("WandbUpload needs Experiment.log_to_wandb = True.")
        self._tracker = experiment.tracker

    def _send(self, folder: Path, epoch: int) -> None:
        import wandb

        if (wandb_run := self._tracker.wandb_run) is None:
            raise ConfigError("its run has been finished")
        artifact = wandb.Artifact(f"checkpoint-{wandb_run.id}", "model", metadata={"epoch": epoch})
        artifact.add_dir(str(folder))
        wandb_run.log_artifact(artifact, aliases=["latest", f"epoch-{epoch}"])


@configurable("engine")
class HubUpload(_Upload):
    """Each checkpoint becomes a commit to a model repository on the Hugging Face Hub.

    The token is that of `hf auth login` or `HF_TOKEN`. It is no setting, since those are saved.

    Args:
        repo_id: The repository, as "user/name". It is created if need be.
        private: Whether a newly created repository is private.
        endpoint: The address of another hub.
        patience_seconds: How long closing the experiment waits for the last upload.
    """

    only_observes = True

    def __init__(
        self,
        repo_id: str,
        private: bool = True,
        endpoint: str | None = None,
        patience_seconds: NonNegative = 300,
    ) -> None:
        super().__init__(patience_seconds)
        self.repo_id, self.private, self.endpoint = repo_id, private, endpoint
        self.destination = f"the Hub repository {repo_id}"

    def prepare(self, experiment: CallbackHost) -> None:
        self._hub = import_extra("huggingface_hub", "hub")
        try:
            import_extra("huggingface_hub.utils", "hub").validate_repo_id(self.repo_id)
        except ValueError as error:
            raise ConfigError(f"HubUpload.repo_id: {error}") from error

    def _send(self, folder: Path, epoch: int) -> None:
        client = self._hub.HfApi(endpoint=self.endpoint)
        repo = client.create_repo(self.repo_id, private=self.private, exist_ok=True)
        files = [self._hub.CommitOperationAdd(path.name, path) for path in sorted(folder.iterdir())]
        client.create_commit(repo.repo_id, files, commit_message=f"Checkpoint of epoch {epoch}")
