import json
import math

import gin
import pytest

from amago_like import Experiment, load_config, load_policy
from amago_like.cli import main
from amago_like.runs.launch import TrainRequest, configure
from amago_like.settings import gin_state
from amago_like.settings.config_files import shipped_names
from tests.support import ROOT, TINY, same_weights, summary, train_arguments


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(*flags, run_dir="run", **settings):
    return main(["train", *train_arguments(run_dir, *flags, **settings)])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--bind", "Experiment.epoks = 3"], "no setting 'epoks'. Did you mean 'epochs'?"),
        (["--bind", "Agnet.tau = 0.1"], "Did you mean 'Agent'?"),
        (["--bind", "Experiment.agent_type = @Agnt"], "Did you mean 'Agent'?"),
        (["--bind", "Experiment.agent_type = @Actor"], "must be a subclass of BaseAgent"),
        (["--bind", "Experiment.batch_size = 'big'"], "batch_size is 'big', but must be a whole"),
        (["--bind", "Experiment.batch_size = 2.5"], "batch_size is 2.5"),
        (["--bind", "Experiment.parallel_actors = 0"], "1 or more"),
        (["--bind", "Agent.gamma = 1.5"], "Agent.gamma is 1.5, but must be a number from 0 to 1"),
        (["--bind", "GRUTrajEncoder.n_layers = -1"], "GRUTrajEncoder.n_layers is -1"),
        (["--bind", "TformerTrajEncoder.n_heads = 5"], "multiple of n_heads"),
        (["--bind", "Experiment.env_mode = sync"], "straight quotes"),
        (["--bind", "Experiment.epochs = [1"], "never closed"),
        (["--bind", "Experiment.epochs = %MANY"], "never defined"),
        (["--bind", "Experiment.val_interval = '3 weeks'"], "like '30 minutes'"),
        (["--bind", "Experiment.traj_save_len = 4"], "at least max_seq_len"),
        (
            ["--bind", "Experiment.exploration_wrapper_type = @BilevelEpsilonGreedy"],
            "rollout_horizon",
        ),
        (["--bind", "import no_such_module"], "No module named 'no_such_module'"),
        (["--config", "cartpol"], "no config 'cartpol'. Did you mean 'cartpole'?"),
        (["--env", "CartPol-v1"], "Did you mean: `CartPole`"),
        (["--env", "no_such_module:Env-v0"], "No module named 'no_such_module'"),
        (["--env", "tests.probes:Unsupported-v0"], "Sequence is not supported"),
        (["--env", "CartPol-v1", "--bind", "Experiment.env_mode = 'async'"], "CartPol"),
        (["--init-from", "nowhere"], "no saved weights at nowhere"),
        (["--bind", "Experiment.traj_encoder_type = @GRUTrajEncoder()"], "without brackets"),
        (["--bind", "DiskTrajDataset.relabeler = @InstructionRelabeler"], "takes an instance"),
        (["--bind", "Actor.discrete_dist_type = @Beta"], "Beta cannot be a discrete"),
        (["--bind", "import amago.no_such_module"], "No module named 'amago_like.no_such_module'"),
        (["--seed", "-1"], "seed is -1"),
        (["--max-minutes", "soon"], "invalid float value"),
        (["--actors", "2", "--mode", "collect"], "cannot go with"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_a_mistake_gets_a_short_message_and_leaves_the_folder_usable(
    capsys, tmp_path, flags, message
):
    assert train(*flags) == 2
    error = capsys.readouterr().err
    assert message in error and len(error.splitlines()) <= 2
    assert not (tmp_path / "run/ckpts/config.txt").exists() and not list(
        tmp_path.glob("run/ckpts/starts/*")
    )


def test_folders_that_cannot_be_used_are_refused(capsys, tmp_path):
    (tmp_path / "file").touch()
    assert train(run_dir="file/run") == 2
    assert "Cannot write to the folder" in capsys.readouterr().err
    assert train(epochs=1) == 0
    before = (tmp_path / "run/metrics.jsonl").read_text()
    assert train() == 2
    assert "already holds a run. Add --resume" in capsys.readouterr().err
    assert (tmp_path / "run/metrics.jsonl").read_text() == before
    assert main(["train"]) == 2 and "--env" in capsys.readouterr().err
    assert main(["train", "--env", "CartPole-v1", "--resume"]) == 2
    assert "--run-dir" in capsys.readouterr().err


def test_a_missing_extra_is_named(launch):
    program = "import sys; sys.modules['popgym'] = None\n"
    program += "from amago_like.cli import main; sys.exit(main())"
    output = launch("-c", program, "train", "--config", "popgym_repeat_previous").finish(status=2)
    assert "popgym is not installed. Install the 'envs' extra" in output


def test_a_config_saved_on_windows_in_an_awkward_path_just_works(tmp_path):
    folder = tmp_path / "mes réglages [1]"
    folder.mkdir()
    windows = b"\xef\xbb\xbf" + TINY.read_bytes().replace(b"\n", b"\r\n")
    (folder / "base.gin").write_bytes(windows)
    (folder / "été 1.gin").write_bytes(b"\xef\xbb\xbfinclude 'base.gin'\r\n" + "# é".encode())
    run = folder / "run é [2] $x"
    assert (
        main(["train", "--config", str(folder / "été 1.gin"), "--run-dir", str(run), "--seed", "3"])
        == 0
    )
    assert train("--seed", 3) == 0
    assert same_weights(*(load_policy(path).agent.state_dict() for path in (run, "run")))


def test_flags_override_configs_and_bind_overrides_flags(capsys):
    assert train("--env", "CartPole-v1", "--seed", 1, "--target-score", 1, seed=2) == 0
    result, output = summary("run"), capsys.readouterr()
    assert (result["seed"], result["stopped_by"]) == (2, "target_score")
    assert "4 x CartPole-v1" in output.out and "left" in output.err and "val score" in output.err


def test_another_limit_lifts_the_default_number_of_epochs():
    def epochs(**flags):
        configure(TrainRequest(config=["cartpole"], **flags))
        return Experiment().epochs

    assert epochs() == 1000
    assert epochs(max_minutes=1) == epochs(bind=["Experiment.budget='9 frames'"]) == math.inf
    assert epochs(max_minutes=1, bind=["Experiment.epochs=3"]) == 3


def test_the_command_line_scores_a_run_that_never_validates():
    assert train(val_interval=None) == 0
    assert summary("run")["final_evaluation"]["Episodes"] == 8


MY_ENV = """
import gin, gymnasium

@gin.configurable
def make(limit=500):
    return gymnasium.make("CartPole-v1", max_episode_steps=limit)
"""


@pytest.mark.extras
def test_a_users_env_in_the_working_directory_reaches_spawned_workers(launch, tmp_path):
    (tmp_path / "my_env.py").write_text(MY_ENV)
    (tmp_path / "mine.gin").write_text(
        "import my_env\nExperiment.make_train_env = @my_env.make\nmake.limit = 3\n"
        "Experiment.env_mode = 'async'\nExperiment.async_env_mp_context = 'spawn'\n"
        "Experiment.epochs = 1\nExperiment.parallel_actors = 1\n"
    )
    launch("-m", "amago_like", "train", "--config", "mine.gin").finish()
    (path,) = tmp_path.glob("runs/*/summary.json")
    assert json.loads(path.read_text())["score"] == 3


ROBOT_DATA = [
    f"LeRobotReader.source = {str(ROOT / 'tests/loading/lerobot_samples/v2-video')!r}",
    "LeRobotReader.camera = 'top'",
]
# What the configs that are bases for others leave to the user.
MISSING = {
    "dagger": ["Experiment.make_train_env = @FogMaze", "DAgger.oracle_type = @ExploringOracle"],
    "video": ["ClipDataset.source = @RecordedClips()", "RecordedClips.make_env = @PointGoal"],
    "lerobot_cloning": ROBOT_DATA,
    "video_bridge_gpu": ROBOT_DATA,
}
# What the samples' short episodes, and a CPU, allow.
SHORTER = {
    "video_bridge_gpu": ["VideoWorldModel.num_hist = 3", "Experiment.batches_per_update = 1"],
    "dreamer_crafter_gpu": [
        *("Experiment.max_seq_len = 3", "Experiment.traj_save_len = 3"),
        *("Experiment.train_timesteps_per_epoch = 4", "Experiment.mixed_precision = 'no'"),
        "DreamerAgent.horizon = 2",
    ],
    "dreamer_gpu": ["Experiment.train_timesteps_per_epoch = 50", "Experiment.max_seq_len = 7"],
}
NEED_OPENGL = ("dreamer_dmc_pixels_gpu", "dreamer_memory_maze_gpu")  # see test_opengl_configs.py
# Only an estimate runs `fitted_q`, since it needs a policy to score: see test_logs_to_policy.py.
TRAINABLE = [name for name in shipped_names() if name not in (*NEED_OPENGL, "fitted_q")]


@pytest.mark.extras
@pytest.mark.parametrize("name", TRAINABLE)
def test_every_shipped_config_runs(name, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    brief = ["epochs = 2", "parallel_actors = 2", "train_batches_per_epoch = 1", "batch_size = 2"]
    steps = {"tmaze_1000": 1001, "dagger": 8, "video": 0, "lerobot": 0}
    brief += [
        f"train_timesteps_per_epoch = {steps.get(name, steps.get(name.partition('_')[0], 500))}",
        *("val_interval = None", "val_timesteps_per_epoch = 0", "target_score = None"),
        *("train_ratio = None", "pretrain_updates = 0"),
    ]
    flags = [
        "--config",
        name,
        "--run-dir",
        "run",
        "--seed=0",
        *(f"--bind=Experiment.{line}" for line in brief),
    ]
    small = ["pendulum_dataset.episodes = 5", "RecordedClips.episodes = 2"]
    small += ["RecordedClips.max_steps = 15", "DAgger.demonstrations = 2"]
    small += ["EvaluationSuite.episodes = 1", "EvaluationSuite.final_episodes = 1"]
    small += ["MiniHack.max_steps = 30", *MISSING.get(name, []), *SHORTER.get(name, [])]
    small += ["PointGoal.pixels = True"] * (name == "video")
    flags += [f"--bind={line}" for line in small]
    flags += ["--env", "CartPole-v1"] * (
        name.startswith("auto")
        or name in ("amago", "dreamer", "dreamer_gpu", "gpu", "popgym", "ppo")
    )
    assert main(["train", *flags]) == 0
    assert summary("run")["gradient_steps"] == 2


def test_the_amago_config_undoes_the_whole_recipe():
    load_config("popgym")
    recipe = gin_state.current_bindings()
    gin.clear_config()
    load_config("amago")
    published = gin_state.current_bindings()
    for key, values in recipe.items():
        assert values.keys() <= published[key].keys(), key
        for name in values:
            default = gin_state.parameters_of(key[1])[name].default
            assert published[key][name] == (
                list(default) if isinstance(default, tuple) else default
            )
