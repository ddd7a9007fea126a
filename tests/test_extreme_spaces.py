"""Spaces that are unbounded, empty or huge."""

import functools
import json

import numpy as np
import pytest
import torch
from gymnasium import spaces

from amago_like import Experiment, export_policy, load_policy, train
from amago_like.agent.trust_region import TrustRegion
from amago_like.envs.vector.recorder import Recorder
from amago_like.errors import ConfigError
from amago_like.nets.policy_dists import GMM, Beta, TanhGaussian
from amago_like.nets.tstep_encoders import AutoTstepEncoder, FFTstepEncoder
from amago_like.runs.launch import TrainRequest, configure
from amago_like.runs.sizing import fit_auto_to_env
from amago_like.settings import gin_state
from amago_like.settings.config_files import bind
from amago_like.spaces import action_codec
from amago_like.spaces.description import agent_interface, build_space, describe_space
from tests.engine.graphs.cases import AUTO
from tests.methods.presets import DREAMER, PPO
from tests.probes import Noise

INF, LARGEST = np.inf, np.finfo(np.float32).max
METHODS = {"agent": (), "auto": AUTO, "ppo": PPO, "dreamer": DREAMER}
ORDER, EMPTY = spaces.Box(0, INF, (1,)), spaces.Box(0, 1, (0,))
RL2 = spaces.Box(-INF, INF, (3,))


@pytest.mark.parametrize(
    ("low", "high", "dtype", "amounts"),
    [
        (0, INF, np.float32, [0, 1e-3, 0.5, 50, 2000, 1e9]),
        (-INF, INF, np.float32, [-1e9, -300, 0, 0.5, 2000]),
        (-LARGEST, LARGEST, np.float32, [-300, 0, 50]),
        (-50, INF, np.float64, [-50, -7, 2000]),
        (-INF, -50, np.float32, [-1e6, -51, -50]),
        (0, INF, np.int64, [0, 1, 2, 50, 20_001]),
        (-INF, INF, np.int16, [-32768, -300, 0, 1, 32767]),
        (0, 2**32 - 1, np.uint32, [0, 3, 2000]),
    ],
)
def test_any_amount_survives_storing_and_the_saved_space(low, high, dtype, amounts):
    space = spaces.Dict(part=spaces.Tuple([spaces.Box(low, high, (), dtype)]))
    codec = action_codec(space)
    saved = action_codec(build_space(describe_space(codec.env_space)))
    stored = codec.to_stored(codec.from_env({"part": [np.array(amounts, dtype)]}))
    assert (np.abs(stored) <= 1).all()
    (found,) = saved.to_env(saved.from_stored(stored))["part"]
    np.testing.assert_allclose(found, amounts, rtol=2e-5, atol=1e-9)
    for extreme in saved.to_env_list(np.float32([[-1], [1]])):
        assert space.contains({"part": (np.array(extreme["part"][0]),)})


def test_the_scale_of_stored_actions_never_changes():
    codec = action_codec(spaces.Box(np.float32([0, -INF, -3]), np.float32([INF, INF, 5])))
    found = codec.to_env(np.float32([[0, 0, 0], [0.5, -0.5, 0.5]]))
    np.testing.assert_allclose(found, [[2, 0, 1], [161.139, -120.835, 3]], rtol=1e-4)
    actions = np.linspace(-1, 1, 101, dtype=np.float32)[:, None].repeat(3, 1)
    np.testing.assert_allclose(codec.from_env(codec.to_env(actions)), actions, atol=1e-6)


def test_random_play_keeps_near_everyday_amounts_or_the_policys_own():
    codec, rng = action_codec(spaces.Tuple([ORDER])), np.random.default_rng(0)
    (amounts,) = codec.to_env(codec.draw(np.zeros((1000, 1), np.float32), rng))
    assert amounts.min() < 0.5 and 10 < amounts.max() < 20
    (amounts,) = codec.to_env(codec.draw(codec.from_env([np.full(1000, 2000)]), rng))
    assert amounts.min() < 0.5 and 4000 < amounts.max() < 6000


@pytest.mark.parametrize("family_type", [TanhGaussian, GMM, Beta])
def test_a_new_policy_draws_everyday_amounts(family_type):
    codec, family = action_codec(ORDER), family_type(1)
    family.adapt_to(codec.space)
    drawn = family.choose(family(torch.zeros(1000, family.input_dimension)), sample=True)
    assert codec.to_env(drawn.numpy()).max() < 300


def test_only_untried_unbounded_actions_are_penalised():
    taken = torch.tensor([[[-0.1, 0.0], [0.3, 0.1]]])
    proposed = torch.tensor([[[[0.2, 1.0]], [[0.9, 0.0]]]])
    tried, untried = TrustRegion(np.array([True, False]))(proposed, taken).flatten()
    assert tried == 0 < untried


def test_a_stored_space_decides_the_range_whatever_the_limit():
    def most(space):
        return action_codec(space).to_env(np.ones((1, 1), np.float32)).item()

    stored = build_space(describe_space(ORDER))
    bind("ActionRange.limit", 3)
    assert most(ORDER) == 3 and most(stored) > 1e12
    bind("ActionRange.like", spaces.Box(0, 10, (1,)))
    assert most(ORDER) == 10 and most(stored) > 1e12
    bind("ActionRange.like", stored)
    assert most(ORDER) == most(stored)


def test_one_agent_does_not_fit_both_scales():
    assert agent_interface(ORDER, ORDER) != agent_interface(ORDER, spaces.Box(0, 9, (1,)))
    assert agent_interface(ORDER, ORDER) == agent_interface(ORDER, spaces.Box(5, INF, (1,)))


class Stock(Noise):
    """Ordering 50 is best."""

    def __init__(self):
        super().__init__(action_space=ORDER, longest=2)

    def step(self, action):
        observation, _, *ending = super().step(action)
        return observation, -abs(action.item() - 50), *ending


@pytest.mark.probe
def test_the_plain_command_learns_a_large_amount(tmp_path, probe_seed):
    settings = {"budget": "256 updates", "Speedups.second_core": False, "verbose": False}
    run = train(Stock, run_dir=tmp_path / "run", settings=settings, seed=probe_seed)
    assert run.score > -50  # two steps of ordering 10 would score -80


class Amounts(Noise):
    """Keeps the amounts that it is given."""

    def __init__(self, played, **spaces_of_env):
        super().__init__(**spaces_of_env)
        self.played = played

    def step(self, action):
        self.played.append(action[1][0].item())
        return super().step(action)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_takes_unbounded_and_empty_parts(method, experiment, tmp_path):
    nothing = spaces.Box(0, 255, (16, 16, 0), np.uint8)
    observes = spaces.Dict(x=spaces.Box(-1, 1, (2,)), none=EMPTY, picture=nothing)
    parameters = spaces.Tuple([ORDER, EMPTY, spaces.Tuple([spaces.Box(0, 1, (0, 2))])])
    acts, played = spaces.Tuple([spaces.Discrete(3), parameters]), []

    def make():
        return Amounts(played, observation_space=observes, action_space=acts)

    run = experiment(*METHODS[method], make_train_env=make, epochs=1)
    run.learn()
    assert run.progress.updates and 2 < max(played) < 300
    export_policy(run.folder.path, tmp_path / "export")
    policy = load_policy(tmp_path / "export")
    assert policy.action_space == acts and acts.contains(policy.act(observes.sample()))


def test_dreamer_needs_something_to_model(experiment):
    with pytest.raises(ConfigError, match="all empty"):
        experiment(*DREAMER, make_train_env=functools.partial(Noise, observation_space=EMPTY))


@pytest.mark.parametrize("method", ["auto", "ppo"])
def test_a_bandit_may_have_nothing_to_observe(method, experiment):
    make = functools.partial(Noise, observation_space=EMPTY)
    run = experiment(*METHODS[method], make_train_env=make, epochs=1)
    run.learn()
    assert run.progress.updates


def test_logged_actions_may_have_an_empty_part():
    codec = action_codec(spaces.Tuple([spaces.Discrete(2), EMPTY]))
    assert codec.from_env(([1, 0, 1], np.zeros((3, 0)))).tolist() == [[1], [0], [1]]
    assert codec.from_env((1, np.zeros(0))).tolist() == [[1]]


def test_many_categories_are_embedded_and_each_has_its_own_row():
    ids = spaces.MultiDiscrete([100_000, 7], start=[50, -3])
    encoder = AutoTstepEncoder(spaces.Dict(ids=ids), RL2)
    assert sum(weights.numel() for weights in encoder.parameters()) < 2_500_000
    ends = torch.tensor([[[50, -3], [100_049, 3]]])
    encoder({"ids": ends}, torch.zeros(1, 2, 3))[..., 0].sum().backward()
    rows = encoder.extractors[0].table.weight.grad.any(1).nonzero().flatten()
    assert rows.tolist() == [0, 99_999, 100_000, 100_006]


@pytest.mark.parametrize("embedded", [True, False])
def test_a_stored_network_is_built_as_it_was(embedded, experiment, tmp_path):
    make = functools.partial(Noise, observation_space=spaces.Discrete(5000))
    bindings = [] if embedded else ["AutoTstepEncoder.embed_above = None"]
    run = experiment(*bindings, make_train_env=make, epochs=1)
    run.learn()
    export_policy(run.folder.path, tmp_path / "export")
    if not embedded:  # as it was written before the setting existed
        path = tmp_path / "export/policy.json"
        record = json.loads(path.read_text())
        record["settings"] = [row for row in record["settings"] if "embed_above" not in row[2]]
        path.write_text(json.dumps(record))
    assert bool(load_policy(tmp_path / "export").agent.tstep_encoder.extracted_keys) == embedded


class Camera(Noise):
    def __init__(self, side=512):
        super().__init__()
        self.observation_space = spaces.Box(0, 255, (side, side, 3), np.uint8)
        self.observation_space.sample = lambda: self.observation_space.low


def sizes_for(env, *bind):
    configure(TrainRequest(env=env, bind=bind))
    with Experiment() as experiment:
        fit_auto_to_env(experiment)
    return experiment.batch_timesteps, experiment.parallel_actors, experiment.traj_save_len


def test_auto_holds_few_large_images_at_once():
    batch, envs, length = sizes_for(Camera)
    assert batch * 512 * 512 * 3 <= 64 << 20 and envs * length * 512 * 512 * 3 <= 256 << 20
    assert gin_state.bound(Experiment)["parallel_actors"] == envs  # as other processes get it
    assert sizes_for(Camera, "Experiment.parallel_actors = 9")[:2] == (batch, 9)


def test_auto_shrinks_the_batch_for_many_actions():
    many, few = (functools.partial(Noise, action_space=spaces.Discrete(n)) for n in (10_000, 2))
    assert sizes_for(many)[0] * 10_000 * 32 <= 64 << 20 < sizes_for(few)[0] * 10_000 * 32


def test_auto_refuses_huge_images(tmp_path):
    with pytest.raises(ConfigError, match="limit is 16 MiB"):
        train(Camera, env_kwargs={"side": 2400}, run_dir=tmp_path)


def test_recording_more_than_fits_in_memory_is_refused():
    terabyte_images = np.broadcast_to(np.uint8(0), (2, 2**20, 2**20))
    with pytest.raises(ConfigError, match="more memory than there is"):
        Recorder({"image": terabyte_images}, np.zeros((2, 3)), (9, 9), seed=0)


def test_a_clone_plays_nothing_a_little_and_a_lot():
    codec, family = action_codec(ORDER), TanhGaussian(1)
    family.adapt_to(codec.space)
    shown = torch.tensor(codec.from_env(np.float32([0, 3, 2000])))
    outputs = torch.zeros(3, 2, requires_grad=True)
    optimizer = torch.optim.Adam([outputs], 0.3)
    for _ in range(200):
        optimizer.zero_grad()
        mean_only = outputs * torch.tensor([1, 0])
        (-family.log_prob(family(mean_only), shown).sum()).backward()
        optimizer.step()
    played = codec.to_env(family.choose(family(outputs), sample=False).detach().numpy())
    np.testing.assert_allclose(played[:, 0], [0, 3, 2000], rtol=0.05, atol=0.01)


def test_sizes_past_the_limits_are_refused():
    with pytest.raises(ConfigError, match="limit is 100,000"):
        action_codec(spaces.Discrete(10**9))
    for encoder_type in (AutoTstepEncoder, FFTstepEncoder):
        with pytest.raises(ConfigError, match="limit is 10,000,000"):
            encoder_type(spaces.Dict(ids=spaces.Discrete(2**40)), RL2)
    encoder = FFTstepEncoder(spaces.Dict(ids=spaces.Discrete(10**5)), RL2, d_hidden=2)
    with pytest.raises(ConfigError, match="One-hots of 100,000 categories for 3,000 timesteps"):
        encoder({"ids": torch.zeros(30, 100)}, torch.zeros(30, 100, 3))
