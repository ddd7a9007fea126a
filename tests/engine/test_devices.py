"""Choosing a device, and what must be the same on a GPU as on a CPU."""

import gc
import os

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from amago_like import Experiment, load_policy, train
from amago_like.cli import main
from amago_like.engine.graphs.recording import record
from amago_like.errors import AmagoWarning, ConfigError, EnvError
from amago_like.settings.migrations import upgrade_settings_gin
from amago_like.system.devices import on_host
from amago_like.system.files import write_json
from tests.engine.graphs.cases import QUIET
from tests.probes import Noise
from tests.simulated_cuda.card import card
from tests.support import TINY, stored, summary, train_arguments, two_ranks

ONE_EPOCH = {"epochs": 1, "verbose": False}


def test_a_missing_gpu_is_named_before_anything_is_written(launch, tmp_path):
    arguments = train_arguments(tmp_path / "run", "--device", "cuda")
    child = launch("-m", "amago_like", "train", *arguments, fork=True, CUDA_VISIBLE_DEVICES="")
    assert "--device is cuda, but torch" in child.finish(status=2)
    assert not (tmp_path / "run").exists()


def test_a_device_that_accelerate_contradicts_is_refused(monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "cpu")
    with pytest.raises(ConfigError, match="Accelerate has been told to use cpu"):
        _ = Experiment(device="cuda").DEVICE


def test_the_summary_of_a_run_on_the_cpu_says_so(tmp_path):
    run = train(config=[TINY, "gpu"], device="cpu", settings=ONE_EPOCH, run_dir=tmp_path)
    assert (run.summary["device"], run.summary["graphed_share"]) == ("cpu", 0)


def test_a_stored_run_of_the_gpu_config_no_longer_insists_on_bf16(tmp_path):
    for source, precision in [("config gpu", "auto"), ("--bind", "bf16")]:
        settings = {"Experiment.mixed_precision": {"value": "bf16", "source": source}}
        write_json(tmp_path / "settings.json", {"format_version": 1, "settings": settings})
        text = "Experiment.mixed_precision = 'bf16'\nSpeedups.traces = True\n"
        upgraded = upgrade_settings_gin(text, tmp_path)
        assert f"mixed_precision = {precision!r}" in upgraded and "traces" not in upgraded


@pytest.mark.gpu
def test_choosing_the_cpu_does_not_start_cuda(launch, tmp_path):
    code = (
        "import amago_like, torch\n"
        f"amago_like.train(config=[{str(TINY)!r}, 'gpu'], device='cpu', run_dir='run')\n"
        "assert not torch.cuda.is_initialized()"
    )
    assert "1 x cpu, mixed precision: no" in launch("-c", code).finish()


@pytest.mark.gpu
def test_the_device_and_its_precision_are_chosen_at_each_start(tmp_path, capsys):
    starts = [("cuda", "cuda", "bf16"), ("cpu", "cpu", "no"), (None, "cuda", "bf16")]
    for epochs, (wanted, device, precision) in enumerate(starts, 1):
        options = {"device": wanted, "resume": True, "settings": {"epochs": epochs}}
        run = train(config=[TINY, "gpu"], run_dir=tmp_path, **options)
        assert f"1 x {device}, mixed precision: {precision}" in capsys.readouterr().out
        assert (run.summary["device"], run.summary["gradient_steps"]) == (device, 4 * epochs)


@pytest.mark.simulated
def test_a_card_that_only_emulates_bf16_is_left_in_float32(monkeypatch):
    monkeypatch.setattr(torch.cuda.get_device_properties(0), "major", 7)
    assert Experiment(mixed_precision="auto").precision == "no"


@pytest.mark.gpu
@pytest.mark.parametrize("encoder", ["GRU", "LSTM"])
def test_torchs_recurrent_networks_are_kept_out_of_autocast(experiment, encoder):
    binding = f"Experiment.traj_encoder_type = @{encoder}TrajEncoder"
    run, casting = experiment(binding, mixed_precision="bf16"), []
    rnn = run.policy.traj_encoder.rnn
    rnn.register_forward_pre_hook(lambda *_: casting.append(torch.is_autocast_enabled("cuda")))
    with run.caster():
        run.policy.traj_encoder(torch.zeros(2, 3, 32, device="cuda"))
    assert casting == [False]


@pytest.mark.simulated
@pytest.mark.parametrize("optimizer", ["adamw", "laprop"])
def test_saving_waits_for_the_card_a_few_times_and_not_for_each_tensor(experiment, optimizer):
    (run := experiment(epochs=1, val_interval=None, optimizer_type=optimizer)).learn()
    with card.counting() as counts:
        run.save_checkpoint()
    assert counts["wait"] < 10 < 100 < counts["download"]
    assert on_host(run.policy.state_dict())._metadata


# Graphs


@pytest.mark.simulated
def test_graphs_outlive_each_other_however_many_come_and_go():
    x = torch.ones(2, device="cuda")
    replay = record(x.exp, x.device)
    for _ in range(40):
        record(x.sin, x.device)()
    assert replay().tolist() == pytest.approx([np.e] * 2) and not card.faults


@pytest.mark.simulated
def test_a_graph_in_a_cycle_is_not_collected_during_a_capture():
    x = torch.ones(2, device="cuda")
    cycle = [record(x.exp, x.device)]
    cycle.append(cycle)
    holder = [cycle]
    del cycle

    def work():
        holder.clear()
        return [[] for _ in range(300_000)] and x.sin()  # enough to set the collector off

    record(work, x.device)
    assert gc.isenabled() and not card.faults


@pytest.mark.simulated
def test_a_failed_capture_restores_the_stream():
    x, before = torch.ones(2, device="cuda"), torch.accelerator.current_stream()
    with pytest.raises(RuntimeError, match="capturing"):
        record(x.tolist, x.device)
    assert torch.accelerator.current_stream() == before and gc.isenabled()


@pytest.mark.simulated
def test_each_seed_releases_its_graphs(tmp_path):
    gc.collect()
    runs = train(config=TINY, bind=QUIET, seeds=[0, 1], run_dir=tmp_path)
    assert all(run.summary["graphed_share"] > 0 for run in runs)
    assert not list(torch.cuda.CUDAGraph.living)


@pytest.mark.simulated
def test_graphs_make_way_for_an_eager_update_that_lacks_memory(experiment, monkeypatch, capsys):
    run = experiment(*QUIET, verbose=True, log_interval=10)
    loss = run._loss

    def cramped(batch, log_step):
        if run.update_graph.holds_memory:
            raise torch.OutOfMemoryError
        return loss(batch, log_step)

    monkeypatch.setattr(run, "_loss", cramped)
    run.learn()
    assert "Updates are not graphed: the card has no room" in capsys.readouterr().out
    assert run.outcome["gradient_steps"] == 12 and 0 < run.update_graph.replays < 7


@pytest.mark.gpu
def test_tf32_lasts_as_long_as_the_run(experiment):
    with experiment():
        assert torch.get_float32_matmul_precision() == "high"
    assert torch.get_float32_matmul_precision() == "highest"


# What is reported


class Glitch(Noise):
    """One reward in the whole run is huge."""

    steps_taken = 0

    def step(self, action):
        observation, _, *rest = super().step(action)
        Glitch.steps_taken += 1
        return observation, 1e9 if Glitch.steps_taken == 2 else 1.0, *rest


@pytest.mark.gpu
def test_a_clipped_reward_is_reported(experiment):
    Glitch.steps_taken = 0
    run = experiment(*QUIET, make_train_env=Glitch, batch_size=24)
    with pytest.warns(AmagoWarning, match="A reward of 1e\\+09 is far beyond"):
        run.learn()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_episode_beyond_the_learned_positions_is_refused(experiment, device):
    bindings = ("TformerTrajEncoder.pos_emb = 'learnable'", "LearnablePosEmb.max_time_idx = 4")
    run = experiment(*QUIET, *bindings, make_train_env="Pendulum-v1", device=device)
    with pytest.raises(ConfigError, match="Raise LearnablePosEmb.max_time_idx"):
        run.collect_new_training_data()
    run.write_latest_policy()
    policy = load_policy(run.folder.path, device=device)
    for _ in range(5):
        policy.act(np.zeros(3, np.float32))
    with pytest.raises(ConfigError, match="reached step 5"):
        policy.act(np.zeros(3, np.float32))


# Envs that use CUDA


class ComputesOnTheGpu(gym.Env):
    """Its observations count its steps. It first uses CUDA in the given method."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def __init__(self, first_use):
        self.first_use = first_use
        self._use_gpu("__init__")

    def _use_gpu(self, place):
        if place == self.first_use:
            torch.ones(1, device="cuda")

    def reset(self, *, seed=None, options=None):
        self._use_gpu("reset")
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        self._use_gpu(f"step {self.time}")
        return np.float32([self.time]), 1.0, self.time == 3, False, {}


def in_a_worker(experiment, first_use):
    torch.ones(1, device="cuda")
    options = {"make_train_env": ComputesOnTheGpu, "env_kwargs": {"first_use": first_use}}
    return experiment(*QUIET, "WorkerProcesses.workers = 1", env_mode="async", **options)


@pytest.mark.gpu
@pytest.mark.parametrize("first_use", ["__init__", "step 1"])
def test_an_env_that_uses_cuda_trains_in_a_worker(experiment, first_use):
    (run := in_a_worker(experiment, first_use)).learn()
    episodes = {tuple(one.obs["observation"][:, 0]) for one in stored(run.folder.path)}
    assert episodes == {(0, 1, 2, 3)}


@pytest.mark.gpu
def test_an_env_that_first_uses_cuda_later_is_told_what_to_set(experiment):
    with pytest.raises(EnvError, match='async_env_mp_context = "spawn"'):
        in_a_worker(experiment, "step 2").learn()


class BatchOnTheGpu(gym.vector.VectorEnv):
    """Episodes of 2, 3 and 4 steps, which pay the action."""

    num_envs, metadata = 3, {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    single_observation_space, single_action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.times = torch.zeros(3, 1, device="cuda")
        return self.times, {}

    def step(self, actions):
        final = self.times + 1
        ended = final[:, 0] == torch.arange(2, 5, device="cuda")
        self.times = final * ~ended[:, None]
        return self.times, actions * ended.new_ones(3), ended, ~ended & ended, {"final_obs": final}


@pytest.mark.gpu
def test_a_vector_env_of_cuda_tensors_trains(experiment):
    (run := experiment(*QUIET, make_train_env=BatchOnTheGpu, env_mode="already_vectorized")).learn()
    episodes = stored(run.folder.path)
    assert {len(one) for one in episodes} == {2, 3, 4}
    for one in episodes:
        assert one.obs["observation"][:, 0].tolist() == list(range(len(one) + 1))
        assert one.rews[:, 0].tolist() == one.actions[:, 1].tolist()


# Several processes


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.simulated)])
def test_ranks_start_from_one_set_of_weights_and_notice_a_drift(launch, tmp_path, device):
    (script := tmp_path / "drift.py").write_text(f"""
import os, torch, amago_like
from amago_like.engine import Callback
from amago_like.nets.actor_critic import Actor

class OwnDraw(Actor):
    pure = fixed_shapes = True
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.mlp.output.bias.data += int(os.environ["RANK"])

class Drift(Callback):
    def __call__(self, run):
        if run.epoch == 1:
            run.policy.actor.mlp.output.bias.data[0] += 0.01 * run.ranks.rank

amago_like.load_config({str(TINY)!r}, bindings={QUIET!r})
with amago_like.Experiment(
    run_name="run", ckpt_base_dir=".", device={device!r}, callbacks=[Drift()],
    agent_type=type("Own", (amago_like.Agent,), {{"pure": True, "fixed_shapes": True,
        "__init__": lambda self, **spaces: amago_like.Agent.__init__(
            self, **spaces, actor_type=OwnDraw)}}),
) as run:
    run.learn()
""")
    for child in [launch(script, fork=device == "cpu", **names) for names in two_ranks()]:
        assert "The weights of rank 1 differ from those of rank 0" in child.finish(status=1)
    assert summary(tmp_path / "run")["gradient_steps"] == 8  # so the first epoch's check passed


@pytest.mark.simulated
def test_the_jobs_of_a_sweep_take_a_gpu_each(tmp_path, monkeypatch):
    (tmp_path / "placed.py").write_text(
        "import os, pathlib\n"
        "from tests.probes import Noise\n"
        "def make():\n"
        "    pathlib.Path('gpu-' + os.environ['CUDA_VISIBLE_DEVICES']).touch()\n"
        "    return Noise()\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([os.environ["PYTHONPATH"], str(tmp_path)]))
    flags = train_arguments("sweep", "--env=placed:make", "--seeds", 0, 1, "--jobs", 2, epochs=1)
    assert main(["sweep", *flags]) == 0
    assert sorted(path.name for path in tmp_path.glob("gpu-*")) == ["gpu-3", "gpu-5"]
