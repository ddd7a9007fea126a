"""The real clients: wandb offline, and the Hub's against a server of our own on loopback."""

import base64
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from amago_like import load_policy
from amago_like.engine import Callback, CheckpointEvaluation, HubUpload, WandbUpload
from amago_like.errors import AmagoWarning, ConfigError
from tests.support import same_weights, wait_until

FILES = ["evaluation.json", "policy.json", "policy.safetensors", "settings.gin", "state.pt"]


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub = self.server
        if "/commits/" in self.path:
            facts = {"authors": [], "date": "2025-01-01T00:00:00.000Z", "message": ""}
            answer = [facts | {"id": f"{n:040}", "title": t} for n, t in enumerate(hub.titles)]
            answer.reverse()
        elif "/tree/" in self.path:
            answer = [{"type": "file", "path": n, "size": 1, "oid": "0"} for n in hub.first_files]
        else:
            answer = {
                kind: [{"name": name, "ref": name, "targetCommit": "0"} for name in names]
                for kind, names in hub.refs.items()
            }
        self.reply(answer)

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        hub.awake.wait(60)
        page = f"{hub.address}/me/maze"
        if self.path.endswith("/repos/create"):
            hub.repo, answer = json.loads(body), {"url": page}
        elif "/preupload/" in self.path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            answer = {"files": [file | plain for file in json.loads(body)["files"]]}
        elif "/super-squash/" in self.path:
            hub.titles, answer = [json.loads(body)["message"]], {}
        else:
            header, *files = (json.loads(line)["value"] for line in body.splitlines())
            hub.titles.append(header["summary"])
            hub.commits.append({file["path"]: base64.b64decode(file["content"]) for file in files})
            answer = {"commitUrl": f"{page}/commit/{'0' * 40}", "commitOid": "0" * 40}
        self.reply(answer)

    def reply(self, answer):
        hub = self.server
        text = json.dumps(answer if hub.status == 200 else {"error": "Quota exceeded"}).encode()
        self.send_response(hub.status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)


@pytest.fixture
def hub(monkeypatch):
    from huggingface_hub import constants

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.address = f"http://127.0.0.1:{server.server_port}"
        server.commits, server.status, server.awake = [], 200, threading.Event()
        server.titles, server.first_files = ["initial commit"], [".gitattributes"]
        server.refs = {"branches": ["main"], "tags": [], "converts": []}
        server.awake.set()
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        monkeypatch.setenv("HF_TOKEN", "hf_not_a_secret")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.awake.set()
        server.shutdown()


class Unhurried(Callback):
    """Lets each upload end before the next checkpoint."""

    reads_checkpoints = True

    def after_checkpoint(self, experiment, folder):
        wait_until(lambda: not experiment.callbacks[0]._is_sending())


def every_epoch(experiment, hub, epochs, options=(), **settings):
    callbacks = [HubUpload("me/maze", endpoint=hub.address, **settings), Unhurried()]
    run = experiment(callbacks=callbacks, epochs=epochs, ckpt_interval=1, **dict(options))
    run.learn()
    return run


def epochs_in(titles):
    return [int(title.split()[3]) for title in titles if title.startswith("Checkpoint")]


def copies(run):
    return list(run.folder.ckpts.glob("uploads/*"))


@pytest.mark.extras
def test_the_hub_gets_the_first_and_the_last_of_checkpoints_that_come_quickly(experiment, hub):
    run = every_epoch(experiment, hub, 5)
    assert epochs_in(hub.titles) == [0, 4] and not copies(run)


@pytest.mark.extras
def test_a_run_squashes_its_own_commits_across_a_resume(experiment, hub):
    options = {"run_name": "r", "resume": True}
    every_epoch(experiment, hub, 2, options, seconds_between=0, max_commits=2).close()
    assert hub.titles[0] == "initial commit" and epochs_in(hub.titles) == [0, 1]
    every_epoch(experiment, hub, 6, options, seconds_between=0, max_commits=2)
    assert len(hub.commits) == 6 and len(hub.titles) == 2 and epochs_in(hub.titles) == [4, 5]


@pytest.mark.extras
@pytest.mark.parametrize("theirs", ["commit", "first commit", "run", "tags", "branches"])
def test_other_history_is_never_rewritten_and_uploads_slow_down(experiment, hub, theirs):
    if theirs == "commit":
        hub.titles.append("Add a model card")
    elif theirs == "first commit":
        hub.first_files.append("policy.safetensors")
    elif theirs == "run":
        every_epoch(experiment, hub, 1).close()
    else:
        hub.refs[theirs].append("paper")
    before = list(hub.titles)
    with pytest.warns(AmagoWarning, match="did not make.* one in 3600 seconds"):
        every_epoch(experiment, hub, 2, max_commits=1)
    assert hub.titles[:-2] == before and epochs_in(hub.titles[-2:]) == [0, 1]


@pytest.mark.extras
def test_the_hub_gets_a_checkpoint_that_load_policy_opens(experiment, hub, tmp_path):
    upload = HubUpload("me/maze", endpoint=hub.address)
    with experiment(callbacks=[upload, CheckpointEvaluation()]) as run:
        run.learn()
    assert hub.repo["name"] == "maze" and "private" in json.dumps(hub.repo)
    assert sorted(hub.commits[-1]) == FILES
    for name, content in hub.commits[-1].items():
        assert b"hf_not_a_secret" not in content
        (tmp_path / name).write_bytes(content)
    assert same_weights(load_policy(tmp_path).agent.state_dict(), run.policy.state_dict())


@pytest.mark.extras
@pytest.mark.parametrize(("fault", "message"), [("refuses", "was not sent"), ("hangs", "Gave up")])
def test_a_failed_upload_is_reported_and_training_goes_on(experiment, hub, fault, message):
    if fault == "refuses":
        hub.status = 400
    else:
        hub.awake.clear()
    patience = 0.2 if fault == "hangs" else 60
    upload = HubUpload("me/maze", endpoint=hub.address, patience_seconds=patience)
    with pytest.warns(AmagoWarning, match=f"{message} .*me/maze"):
        run = experiment(callbacks=[upload])
        run.learn()
        run.close()
    assert run.outcome["gradient_steps"] == 12 and not hub.commits
    hub.awake.set()
    if sender := upload._sender:
        sender.join()


def test_wandb_gets_an_artifact(experiment):
    with pytest.raises(ConfigError, match="needs Experiment.log_to_wandb"):
        experiment(callbacks=[WandbUpload()])
    callbacks = [CheckpointEvaluation(), WandbUpload()]
    with experiment(callbacks=callbacks, log_to_wandb=True, epochs=1) as run:
        run.learn()
    (log,) = run.folder.path.glob("wandb_logs/wandb/offline-run-*/*.wandb")
    assert all(name.encode() in log.read_bytes() for name in [*FILES, "epoch-0"])


def test_offline_wandb_keeps_one_checkpoint_and_that_in_the_run_folder(experiment, tmp_path):
    (tmp_path / "r/ckpts/uploads/left-by-a-killed-start").mkdir(parents=True)
    (tmp_path / "r/ckpts/starts").mkdir()
    options = {"run_name": "r", "log_to_wandb": True, "ckpt_interval": 1}
    with experiment(callbacks=[WandbUpload(), Unhurried()], **options) as run:
        run.learn()
    (log,) = run.folder.path.glob("wandb_logs/wandb/offline-run-*/*.wandb")
    (kept,) = log.parent.glob("checkpoint-*")
    assert str(kept / "state.pt").encode() in log.read_bytes()  # where `wandb sync` will look
    assert same_weights(load_policy(kept).agent.state_dict(), run.policy.state_dict())
    assert not copies(run) and not list(Path(os.environ["WANDB_DATA_DIR"]).rglob("staging/*"))


def test_behind_a_slow_wandb_only_the_newest_waits_and_a_failure_is_told(experiment, monkeypatch):
    """The client is offline, but says that it is not, and its wait stands in for the service."""
    import wandb

    answered, sent = threading.Event(), []

    def wait(artifact):
        sent.append(artifact.metadata["epoch"])
        answered.wait(60)
        if all(Path(one.local_path).exists() for one in artifact.manifest.entries.values()):
            raise ValueError("Quota exceeded")

    class Watcher(Callback):
        reads_checkpoints = True

        def after_checkpoint(self, experiment, folder):
            wait_until(lambda: sent)
            assert len(copies(experiment)) <= 2
            if experiment.epoch == 3:
                answered.set()

    run = experiment(
        callbacks=[WandbUpload(), Watcher()], log_to_wandb=True, ckpt_interval=1, epochs=4
    )
    monkeypatch.setattr(type(wandb.run), "offline", False)
    monkeypatch.setattr(wandb.Artifact, "wait", wait)
    with pytest.warns(AmagoWarning, match="epoch [03] was not sent to wandb: Quota exceeded"):
        run.learn()
    assert sent == [0, 3] and not copies(run)
