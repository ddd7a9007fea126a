"""`train` and `Run`, env arguments, and what a run remembers."""

import functools
import json
import sys

import gin
import gymnasium as gym
import numpy as np
import pytest
import torch

import amago_like
from amago_like import Experiment, Run, load_config, load_policy, train
from amago_like.cli import main
from amago_like.errors import ConfigError
from amago_like.nets.traj_encoders import GRUTrajEncoder, LSTMTrajEncoder
from amago_like.report.naming import task_of
from amago_like.report.runs import read_run
from amago_like.settings import gin_state
from tests.support import TINY, same_weights


class Pays(gym.Env):
    """It is not decorated. An episode's return is `delay`, plus a half if `loud`."""

    observation_space, action_space = gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(2)

    def __init__(self, delay=2, loud=False, name=""):
        self.delay, self.loud, self.name = delay, loud, name

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.float32(self.np_random.random(2)), {}

    def step(self, action):
        self.steps += 1
        over = self.steps == self.delay
        return np.zeros(2, np.float32), 1 + 0.5 * (over and bool(self.loud)), over, False, {}


class OwnEncoder(GRUTrajEncoder):
    def __init__(self, tstep_dim, max_seq_len, width=3):
        super().__init__(tstep_dim, max_seq_len, d_hidden=width, d_output=width, n_layers=1)


PAYS = f"{__name__}:Pays"
BRIEF = {"epochs": 1, "verbose": False}


@pytest.fixture
def quick(tmp_path):
    def run(env=PAYS, name="run", settings=None, **flags):
        settings = BRIEF | (settings or {})
        return train(env, settings=settings, run_dir=tmp_path / name, **{"config": TINY} | flags)

    return run


def recorded(run, key):
    return json.loads((run.path / "ckpts/settings.json").read_text())["settings"][key]["value"]


def command(*arguments):
    assert main([*map(str, arguments)]) == 0


def test_a_run_has_a_score_a_policy_an_evaluation_and_a_report(quick, tmp_path):
    run = quick(seed=np.int64(3))
    again = Run(tmp_path / "run")
    assert run.score == again.score == again.evaluate(episodes=5)["score"] == 2
    assert again.path == run.path and again.summary["seed"] == 3 and len(again.history) > 1
    assert again.policy().act([0, 0]) in (0, 1)
    assert load_policy(again.export(tmp_path / "out")).act([0, 0]) in (0, 1)
    assert "Episode Length" in again.report().read_text()
    assert "score </b>" not in run._repr_html_() and "image/png" in run._repr_html_()
    with pytest.raises(ConfigError, match="There is no run in"):
        Run(tmp_path)


def test_it_does_what_the_command_does(quick, tmp_path):
    run = quick(seed=0, settings={"Agent.gamma": np.float64(0.5)})
    flags = ("--bind", "Agent.gamma = 0.5", "--bind", "Experiment.epochs = 1", "--seed", 0)
    command("train", "--config", TINY, "--env", PAYS, *flags, "--run-dir", tmp_path / "typed")
    weights = (one.policy().agent.state_dict() for one in (run, Run(tmp_path / "typed")))
    assert same_weights(*weights)


def test_calls_share_nothing_with_each_other_or_the_process(quick):
    load_config("popgym", "ppo")
    before, drawn = gin.config_str(), torch.get_rng_state()
    first, second = quick(name="a", settings={"agent_type": "multitask"}), quick(name="b")
    agents = [type(run.policy().agent).__name__ for run in (first, second)]
    assert agents == ["MultiTaskAgent", "AutoAgent"]
    assert first.summary["seed"] != second.summary["seed"]
    with pytest.raises(ConfigError, match="Did you mean 'gamma'"):
        quick(name="c", settings={"Agent.gama": 1})
    assert gin.config_str() == before and torch.equal(torch.get_rng_state(), drawn)


def test_an_agents_short_name_brings_its_config(tmp_path):
    settings = BRIEF | {"agent_type": "ppo", "traj_encoder_type": "LSTM", "parallel_actors": 4}
    run = train(PAYS, settings=settings, run_dir=tmp_path / "a")
    assert isinstance(run.policy().agent.traj_encoder, LSTMTrajEncoder)
    assert recorded(run, "Experiment.exploration_wrapper_type") is None
    bound = train(
        PAYS, settings=BRIEF, bind="Experiment.agent_type = 'ppo'", run_dir=tmp_path / "c"
    )
    assert type(bound.policy().agent) is type(run.policy().agent)
    tuned = train(PAYS, settings=BRIEF, init_from=run, run_dir=tmp_path / "b")
    assert tuned.policy().agent.describe() == run.policy().agent.describe()
    with pytest.raises(ConfigError, match="one of: .*gru, identity, lstm"):
        train(PAYS, settings={"traj_encoder_type": "ltsm"})


@pytest.mark.parametrize(
    "encoder",
    [functools.partial(GRUTrajEncoder, d_output=5), functools.partial(OwnEncoder, width=5)],
)
def test_a_partial_trains_loads_and_resumes(quick, experiment, encoder):
    run = quick(settings={"traj_encoder_type": encoder})
    built = experiment(traj_encoder_type=encoder, epochs=1)
    built.learn()
    gin.clear_config()
    resumed = train(run_dir=run, resume=True, settings={"epochs": 2})
    assert resumed.summary["epochs"] == 2
    for place in (run, built.folder.path):
        modules = load_policy(place).agent.modules()
        assert [one.emb_dim for one in modules if isinstance(one, GRUTrajEncoder)] == [5]


@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        (PAYS, {"delay": 3}),
        (Pays, {"delay": 3}),
        (functools.partial(Pays, delay=9, name="x"), {"delay": 3}),
        (functools.partial(Pays, 3), None),
        (lambda delay: Pays(delay), {"delay": 3}),
        ([Pays, PAYS], {"delay": 3}),
        ("CartPole-v1", {"max_episode_steps": 3}),
    ],
)
def test_arguments_reach_any_kind_of_env(quick, env, kwargs):
    run = quick(env, env_kwargs=kwargs)
    assert run.score == run.evaluate(2)["score"] == 3


def test_typed_arguments_are_recorded_and_may_be_changed_in_an_evaluation(tmp_path, capsys):
    flags = ("--env-kwargs", "delay=3", "loud=false", "--env-kwargs", "name=a=b $x")
    command("train", "--config", TINY, "--env", PAYS, *flags, "--run-dir", tmp_path)
    assert "{'delay': 3, 'loud': False, 'name': 'a=b $x'}" in " ".join(
        (tmp_path / "ckpts/settings.gin").read_text().split()
    )
    for more, score in (
        ((), 3),
        (("--env-kwargs", "loud=TRUE"), 3.5),
        (("--env", "CartPole-v1"), 0),
    ):
        capsys.readouterr()
        status = main(["evaluate", str(tmp_path), "--json", *more])
        printed = capsys.readouterr()
        assert json.loads(printed.out)["score"] == score if score else "same spaces" in printed.err
        assert status == (0 if score else 2)


@pytest.mark.parametrize(
    ("env", "typed", "said"),
    [
        (PAYS, "dealy=3", "Pays takes no argument 'dealy'. Did you mean 'delay'?"),
        ("CartPole-v1", "dealy=3", "takes no argument 'dealy'"),
        (PAYS, "delay", "is not NAME=VALUE"),
    ],
)
def test_a_wrong_argument_is_named(env, typed, said, tmp_path, capsys):
    assert main(["train", "--env", env, "--env-kwargs", typed, "--run-dir", str(tmp_path)]) == 2
    assert said in capsys.readouterr().err


def test_an_undecorated_class_is_bound_in_each_later_process(launch, tmp_path):
    def run(*arguments):
        return launch("-m", "amago_like", *arguments, fork=True).finish()

    place = ("--run-dir", tmp_path / "run")
    run("train", "--config", TINY, "--env", PAYS, "--bind", "Pays.delay = 4", *place)
    assert "Return: 4 " in run("evaluate", tmp_path / "run")
    more = ("--bind", "Experiment.epochs = 4", "--bind", "Pays.loud = True")
    assert "score 4.5 " in run("train", *place, "--resume", *more)
    assert "Return: 1.5 " in run("evaluate", tmp_path / "run", "--bind", "Pays.delay = 1")


def test_an_id_is_found_in_the_package_that_is_named_and_a_typo_imports_nothing(
    quick, tmp_path, monkeypatch
):
    site = tmp_path / "site"
    site.mkdir()
    (site / "far_envs.py").write_text(f"import gymnasium\ngymnasium.register('Far-v0', {PAYS!r})\n")
    monkeypatch.syspath_prepend(site)
    with pytest.raises(ConfigError, match="Cannot make the env 'Fra-v0'"):
        quick("Fra-v0", "typo")
    assert "far_envs" not in sys.modules
    assert quick("far_envs:Far-v0").score == 2


def test_a_resume_needs_only_the_folder_and_forgets_no_binding(tmp_path, capsys):
    (own := tmp_path / "own.gin").write_text("Agent.gamma = 0.8\nAgent.tau = 0.2\n")
    place, configs = ("--run-dir", tmp_path / "run"), ("--config", TINY, "--config", own)
    typed = ("--bind", "Agent.gamma = 0.5", "--bind", "Experiment.steps_per_run = 4")
    command("train", *configs, "--env", PAYS, "--env-kwargs", "delay=3", *typed, *place)
    command("train", *place, "--resume")
    run, printed = Run(tmp_path / "run"), capsys.readouterr()
    assert "Agent.gamma=0.5" in printed.out and "have changed" not in printed.err
    assert (run.summary["gradient_steps"], recorded(run, "Agent.tau")) == (8, 0.2)
    assert run.evaluate(1)["score"] == 3

    own.write_text("Agent.gamma = 0.8\n")  # the file alone says what it holds
    command("train", *configs, *place, "--resume")
    assert recorded(run, "Agent.gamma") == 0.5 and recorded(run, "Agent.tau") != 0.2


def test_env_arguments_are_merged_and_a_commands_own_binding_wins(quick):
    run = quick(Pays, env_kwargs={"delay": 3, "name": np.arange(2), "loud": np.inf})
    assert Run(run.path).evaluate(1)["score"] == run.evaluate(1, env=Pays)["score"] == 3.5
    assert run.evaluate(1, bind="Pays.delay = 5")["score"] == 5.5
    more = {"run_dir": run, "resume": True}
    assert train(**more, settings={"epochs": 2}, env_kwargs={"loud": False}).score == 3
    assert train(**more, settings={"epochs": 3, "Pays.delay": 4}).score == 4
    odd = quick(Pays, "odd", env_kwargs={"name": object()})
    assert odd.evaluate(1)["score"] == 2
    with pytest.raises(ConfigError, match="could not record its env's argument 'name'"):
        Run(odd.path).evaluate(1)


def test_a_binding_means_this_calls_env_whatever_else_has_its_name(quick):
    def namesake(module):
        return type("TwoRooms", (Pays,), {"__module__": module, "__init__": Pays.__init__})

    for delay, module in enumerate(["one", "other"], 3):
        assert quick(namesake(module), module, settings={"TwoRooms.delay": delay}).score == delay


def test_a_partials_arguments_name_its_task(quick):
    runs = quick(functools.partial(Pays, 3), "a"), quick(name="b", settings={"Pays.delay": 3})
    assert {task_of(read_run(run.path, "")) for run in runs} == {f"{PAYS} (delay=3)"}
    assert runs[0].report(format="svg", reference=1).with_name("scores.csv").exists()


def test_a_new_limit_replaces_only_the_one_that_was_met(quick):
    run = quick(settings={"budget": "9 updates"})
    assert train(run_dir=run, resume=True).summary["epochs"] == 1
    assert train(run_dir=run, resume=True, max_minutes=1).summary["stopped_by"] == "budget"


def test_a_learners_role_is_not_remembered(quick, tmp_path):
    load_config(TINY, bindings=[f"Experiment.make_train_env = {PAYS!r}"])
    with Experiment(
        ckpt_base_dir=tmp_path, run_name="run", start_collecting_at_epoch=np.inf
    ) as run:
        run.start()
    assert train(run_dir=tmp_path / "run", resume=True, settings=BRIEF).summary["total_frames"]


def test_seeds_give_a_run_each_and_remember_together(quick, tmp_path):
    quick(seeds=[0], env_kwargs={"delay": 5})
    with pytest.raises(ConfigError, match="Add --seeds 0"):
        train(run_dir=tmp_path / "run", resume=True)
    runs = train(run_dir=tmp_path / "run", resume=True, seeds=range(2))
    assert [(run.summary["seed"], run.score) for run in runs] == [(0, 5), (1, 5)]


def test_the_names_are_public():
    assert {"train", "Run"} <= set(amago_like.__all__) and not gin_state.current_bindings()


def test_a_log_gets_whole_lines(launch, tmp_path):
    arguments = ("train", "--config", TINY, "--run-dir", tmp_path / "run")
    launch("-m", "amago_like", *arguments, fork=True).finish()
    (log,) = tmp_path.glob("*.log")
    assert b"100%" in log.read_bytes() and b"\r" not in log.read_bytes()


@pytest.mark.extras
def test_a_notebook_shows_a_bar_the_score_and_a_curve(tmp_path):
    import nbclient
    import nbformat

    env = "import gymnasium as gym\nclass Pole(gym.Wrapper):\n    def __init__(self, limit=9):\n"
    env += "        super().__init__(gym.make('CartPole-v1', max_episode_steps=limit))"
    trains = "import amago_like\nsettings = {'epochs': 6, 'Pole.limit': 5}\n"
    trains += "run = amago_like.train(Pole, settings=settings, run_dir='a')\nrun"
    cells = [env, trains, "amago_like.Run('a').evaluate(episodes=3)['score']"]
    book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(book, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = book.cells[1].outputs
    bar, shown = (one.data for one in outputs if "data" in one)
    text = "".join(one.get("text", "") for one in outputs)
    assert "application/vnd.jupyter.widget-view+json" in bar
    assert "100%" in str(book.metadata["widgets"])
    assert "score 5 after" in text and "\r" not in text
    assert "score 5" in shown["text/html"] and "image/png" in shown["text/html"]
    assert book.cells[2].outputs[-1].data["text/plain"] == "5.0"
