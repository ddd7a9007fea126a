"""Secrets reach the env and the networks, and nothing that is printed or shared."""

import functools
import json
import re
import sys

import gin
import gymnasium as gym
import pytest
import torch

from amago_like import Experiment, load_config, load_policy, train
from amago_like.cli import main
from amago_like.engine import Callback, CheckpointEvaluation
from amago_like.errors import AmagoWarning
from amago_like.nets.traj_encoders import FFTrajEncoder
from amago_like.report.groups import group_runs
from amago_like.report.runs import find_runs
from amago_like.system.redaction import HIDDEN, redact
from tests.report.folders import readable_files_with, scores, write_run
from tests.support import TINY

SECRETS = [
    *({name: "CANARY"} for name in ("api_key", "apiKey", "X-API-Key", "OPENAI_KEY", "key")),
    *({name: "CANARY"} for name in ("password", "db_pwd", "token", "hf_token", "client_secret")),
    {"password": 'it\'s "CANARY", ) too'},
    {"url": "postgres://me:p@ss/CANARY@db:5432/x"},
    {"url": "https://CANARY@example.org/repo"},
    {"url": "https://example.org/v1?size=3&access_token=CANARY&b=2"},
    {"connection": "host=db password=CANARY user=me"},
    {"options": {"headers": {"Authorization": "Bearer CANARY"}}},
    {"headers": [("x-api-key", "CANARY")]},
    {"auth": ("me", "CANARY")},
    {"credentials": {"user": "me", "value": "CANARY"}},
    {"command": ["simulator", "--token", "CANARY"]},
    {"login": ("me", "CANARY")},
    {"id_token": "CANARY"},
    {"header": "Basic bWU6CANARY0="},
    {"model": "sk-CANARY0123456789abcdef"},
]
ORDINARY = {
    "mask_key": "legalMoves",
    "max_tokens": 4096,
    "price_key": "Close",
    "sensor_key": "lidar0",
    "pad_token": "PADDING",
    "query_token": "[Q]",
    "eos_token": 50256,
    "tokenizer": "GPT-2",
    "use_auth_token": True,
    "api_key": None,
    "token_file": "/run/Token",
    "secret_length": 1000,
    "keys": ["token", "Position"],
    "url": "http://localhost:8000/a@b",
    "key": "door",
    "hdf_key": "EURUSD",
    "close_key": "adjClose",
    "reading_key": "sensor_123",
    "group_key": "store-id",
    "name": "Basic Training-v0",
    "line": "key = jax.random.PRNGKey(0)",
}


@pytest.mark.parametrize("value", SECRETS, ids=repr)
def test_a_secret_is_hidden_in_a_value_and_in_its_text(value):
    for form in (value, repr(value), json.dumps(value), functools.partial(dict, **value)):
        hidden = str(redact(form, known=()))
        assert "CANARY" not in hidden and HIDDEN in hidden and next(iter(value)) in hidden


def test_ordinary_settings_are_left_alone():
    lines = "\n".join(f"Env.{name} = {value!r}" for name, value in ORDINARY.items())
    for form in (ORDINARY, repr(ORDINARY), json.dumps(ORDINARY), lines, "Unknown token: expected"):
        assert redact(form, known=()) == form


def test_only_the_secret_part_is_hidden():
    assert redact("db://me:Hunter2@db/x", known=()) == "db://me:<hidden>@db/x"
    assert redact({"password": 123456}) == {"password": HIDDEN}
    assert redact("key=zzabcdefghijkl", known=()) == "key=<hidden>"
    said = "test was refused in /tmp/test/latest"
    assert redact(said, known={"test"}) == "<hidden> was refused in /tmp/test/latest"


class Keyed(gym.Env):
    """Pays 1 if it has been given the real secrets."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, api_key, url="db://me:CANARY-2@db", mask_key="moves", fails=False):
        self.pay = float((api_key, url) == ("CANARY-1", "db://me:CANARY-2@db"))
        self.api_key, self.fails = api_key, fails

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        if self.fails:
            raise ValueError(f"The server refused {self.api_key}")
        return 0, self.pay, True, False, {}


@gin.configurable
class Gated(FFTrajEncoder):
    def __init__(self, tstep_dim, max_seq_len, hub_token=None):
        super().__init__(tstep_dim, max_seq_len)
        self.hub_token = hub_token


def token_of(policy):
    return next(one.hub_token for one in policy.agent.modules() if isinstance(one, Gated))


def test_a_run_shares_no_secret_and_still_resumes_and_evaluates(tmp_path, capsys):
    bind = ["KEY = 'CANARY-1'", "Keyed.api_key = %KEY", "Gated.hub_token = 'CANARY-3'"]
    bind += ["Experiment.traj_encoder_type = @Gated", "Experiment.epochs = 1"]
    bind += ["Experiment.callbacks = [@CheckpointEvaluation()]"]
    kwargs = {"url": "db://me:CANARY-2@db", "mask_key": "legal"}
    options = {"config": TINY, "run_dir": tmp_path / "run"}
    train(Keyed, env_kwargs=kwargs, bind=bind, **options)
    run = train(resume=True, bind="Experiment.epochs = 2", **options)
    assert run.score == run.evaluate(2)["score"] == 1
    assert token_of(run.policy()) == "CANARY-3"
    export = run.export(tmp_path / "export")
    assert token_of(load_policy(export)) == HIDDEN
    gin.bind_parameter("Gated.hub_token", "mine")
    assert token_of(load_policy(export)) == "mine"

    said = "".join(capsys.readouterr())
    assert "As in the run so far" in said and "CANARY" not in said
    assert readable_files_with("CANARY", tmp_path) == []
    for sent in run.path.glob("ckpts/training_states/*/*"):
        assert b"CANARY" not in sent.read_bytes()
    assert "'mask_key': 'legal'" in sent.with_name("settings.gin").read_text()


def test_a_positional_secret_stays_out_of_checkpoints_and_errors(tmp_path):
    class Fail(Callback):
        reads_checkpoints = True

        def after_checkpoint(self, experiment, folder):
            raise ValueError("The server refused CANARY-4")

    load_config(TINY)
    options = {"ckpt_base_dir": tmp_path, "callbacks": [CheckpointEvaluation(), Fail()]}
    maker = functools.partial(Keyed, "CANARY-4")
    with Experiment(make_train_env=maker, **options) as run, pytest.raises(ValueError):
        run.learn()
    assert "The server refused <hidden>" in run.folder.summary.read_text()
    assert readable_files_with("CANARY", tmp_path) == []


def test_a_command_prints_no_secret_that_an_env_raises(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    flags = ["--env", f"{__name__}:Keyed", "--env-kwargs", "api_key=CANARY-5", "fails=True"]
    with pytest.raises(ValueError) as raised:
        main(["train", *flags, "--run-dir", str(tmp_path)])
    sys.excepthook(raised.type, raised.value, None)
    said = capsys.readouterr().err
    assert "refused <hidden>" in said and "CANARY" not in said


def test_a_secret_in_an_earlier_releases_checkpoint_is_not_printed(experiment):
    run = experiment(epochs=1)
    run.learn()
    (path,) = run.folder.states.glob("*/state.pt")
    state = torch.load(path)
    state["settings"]["Experiment.env_kwargs"] = '{"dict": [["api_key", "CANARY-6"]]}'
    torch.save(state, path)
    with pytest.warns(AmagoWarning, match=r'\["api_key", "<hidden>"\]'):
        experiment(epochs=1, run_name=run.run_name, resume=True)


def test_a_run_without_secrets_stays_readable_by_others(experiment):
    folder = experiment().folder
    (usual := folder.path / "usual").touch()
    assert folder.settings.stat().st_mode == usual.stat().st_mode


def test_a_report_hides_what_stored_settings_hold(tmp_path):
    for number in range(2):
        config = f"""
KEY = 'CANARY-7{number}'
Experiment.make_train_env = @Keyed
Keyed.api_key = %KEY
Gated.password = \\
    ('CANARY {number} wrapped '
     'over CANARY lines')
Experiment.env_kwargs = \\
    {{'mask_key': 'legal{number}',
     'url': 'db://me:CANARY-8@db'}}
"""
        write_run(tmp_path / f"runs/{number}", scores(1), score=1, config=config)
    assert main(["report", str(tmp_path / "runs"), "--out", str(out := tmp_path / "out")]) == 0
    assert not [path.name for path in out.iterdir() if "canary" in path.name]
    assert readable_files_with("CANARY", out) == []
    task = r"Keyed \(mask_key=legal1, url=db://me:<hidden \d>@db\)"
    assert re.search(task, (out / "scores.csv").read_text())


def test_tasks_that_differ_in_a_hidden_value_are_not_pooled(tmp_path):
    for seed, token in enumerate(["WETH", "USDC", "WETH"]):
        config = (
            f"Experiment.make_train_env = 'Swap'\nExperiment.env_kwargs = {{'token': '{token}'}}"
        )
        write_run(tmp_path / str(seed), scores(1), seed, score=1, config=config)
    groups = {one.task: len(one.runs) for one in group_runs(find_runs([tmp_path]))}
    assert groups == {"Swap (token=<hidden 1>)": 2, "Swap (token=<hidden 2>)": 1}
