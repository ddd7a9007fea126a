"""The real clients: wandb offline, and the Hub's against a server of our own on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from amago_like import load_policy
from amago_like.engine import CheckpointEvaluation, HubUpload, WandbUpload
from amago_like.errors import AmagoWarning, ConfigError
from tests.support import same_weights

FILES = ["evaluation.json", "policy.json", "policy.safetensors", "settings.gin", "state.pt"]


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        hub.awake.wait(60)
        page = f"{hub.address}/me/maze"
        if self.path.endswith("/repos/create"):
            hub.repo, answer = json.loads(body), {"url": page}
        elif "/preupload/" in self.path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            answer = {"files": [file | plain for file in json.loads(body)["files"]]}
        else:
            _, *files = (json.loads(line)["value"] for line in body.splitlines())
            hub.commits.append({file["path"]: base64.b64decode(file["content"]) for file in files})
            answer = {"commitUrl": f"{page}/commit/{'0' * 40}", "commitOid": "0" * 40}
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
        server.awake.set()
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        monkeypatch.setenv("HF_TOKEN", "hf_not_a_secret")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.awake.set()
        server.shutdown()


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
