import math

import gin
import numpy as np
import pytest
import torch
from gymnasium import spaces

from amago_like import load_policy
from amago_like.envs.builtin.point import PointGoal
from amago_like.errors import ConfigError
from amago_like.loading import StreamDataset
from amago_like.methods.dreamer import agent as agent_module
from amago_like.methods.dreamer import observations
from amago_like.methods.dreamer import rssm as rssm_module
from tests.probes import Noise
from tests.support import (
    ACTION_SPACES,
    collate,
    random_batch,
    random_trajectory,
    same_weights,
    stored,
)

PICTURE = spaces.Box(0, 255, (3, 13, 18), np.uint8)
EVERYTHING = spaces.Dict(
    front=PICTURE,
    back=spaces.Box(0, 255, (13, 18), np.uint8),
    grid=spaces.Box(-1, 1, (2, 3)),
    kind=spaces.Discrete(3, start=-1),
    kinds=spaces.MultiDiscrete([2, 3]),
)


@pytest.fixture
def likeliest_latents(monkeypatch):
    def likeliest(probabilities, draws=None):
        return torch.eye(probabilities.shape[-1])[probabilities.argmax(-1)]

    for module in (agent_module, rssm_module):
        monkeypatch.setattr(module, "draw_one_hot", likeliest)


def test_the_losses_at_the_start(dreamer):
    agent = dreamer().policy
    agent(random_batch([2, 4]), log_step=True)
    info = {name: value.item() for name, value in agent.update_info.items()}
    assert info["Reward Loss"] == pytest.approx(math.log(41))
    assert info["Replay Value Loss"] == pytest.approx(2 * math.log(41))
    assert info["Imagined Reward"] == info["Value"] == 0 and info["Return Scale"] == 1
    assert info["Dynamics Loss"] == info["Representation Loss"] >= 1


@pytest.mark.parametrize(
    ("loss", "reached"),
    [
        ("Actor Loss", {"actor"}),
        ("Critic Loss", {"critic"}),
        ("Replay Value Loss", {"critic", "encoder", "rssm"}),
        ("Reward Loss", {"reward_head", "encoder", "rssm"}),
        ("Redundancy Loss", {"projection", "encoder", "rssm"}),
    ],
)
def test_each_loss_trains_only_its_own_parts(dreamer, loss, reached):
    run = dreamer("WorldModel.decoder = False")
    run.train_step(random_batch([2, 4]), False)
    run.policy(random_batch([3, 4]), False)
    run.policy.update_info[loss].backward()
    names = [n for n, p in run.policy.named_parameters() if p.grad is not None and p.grad.any()]
    assert {name.removeprefix("world.").partition(".")[0] for name in names} == reached


@pytest.mark.parametrize("actions", ACTION_SPACES)
def test_filtering_a_replayed_episode_gives_the_memories_of_acting(
    dreamer, likeliest_latents, actions
):
    run = dreamer(make_train_env=lambda: Noise(action_space=ACTION_SPACES[actions]))
    run.collect_new_training_data()
    episodes = stored(run.folder.path)
    seen = run.policy.world.filter(collate(episodes))
    assert len({len(episode) for episode in episodes}) > 3
    for episode, memories in zip(episodes, seen.packing.unpack(seen.memories), strict=True):
        found = memories[: len(episode)].detach()
        np.testing.assert_allclose(found, episode.extras["memory"], atol=1e-3)


def test_replayed_returns_by_hand(dreamer, monkeypatch):
    agent = dreamer("DreamerAgent.gamma = 0.5", "DreamerAgent.return_lambda = 0.5").policy
    cut_off = random_trajectory(2, terminated=False, truncated=True)
    ended, longer = random_trajectory(1), random_trajectory(3)
    for trajectory in (cut_off, ended, longer):
        trajectory.rl2s[1:, 0] = 1
    batch = collate([cut_off, ended, longer])
    imagined = torch.tensor([0.0, 8, 16, 0, 99, 0, 0, 0, 99])
    given = []
    monkeypatch.setattr(agent.two_hot, "loss", lambda _, targets: given.append(targets) or targets)
    agent._replay_value_loss(batch, agent.world.filter(batch), imagined, torch.arange(9.0))
    assert given[0][:, 0].tolist() == [1 + 0.5 * (4 + 4.5), 9, 1, 1.3125, 1.25, 1]
    assert given[0][:, 1].tolist() == [0, 1, 3, 5, 6, 7]


def test_the_slow_critic_follows(dreamer):
    run = dreamer()
    run.train_step(random_batch([2, 4]), False)
    live, slow = run.policy.critic[-1].weight, run.policy.slow_critic[-1].weight
    assert live.any()
    torch.testing.assert_close(slow, 0.02 * live, atol=0, rtol=1e-5)


@pytest.mark.parametrize(("decoder", "precision"), [(True, "bf16"), (False, "no")])
def test_any_mix_of_observations_trains_and_acts_after_loading(dreamer, decoder, precision):
    options = {"epochs": 1, "mixed_precision": precision}
    binding = f"WorldModel.decoder = {decoder}"
    run = dreamer(binding, make_train_env=lambda: Noise(EVERYTHING), **options)
    run.learn()
    spec = run.policy.world.encoder.spec
    assert (spec.vector_width, sorted(spec.image_channels)) == (6 + 3 + 5, [1, 3])
    assert run.outcome["gradient_steps"] == 2
    assert len(run.learner.optimizers["optimizer"].state) == len(run.policy.trainable_params)
    gin.clear_config()
    assert load_policy(run.folder.path).act(EVERYTHING.sample()) in range(3)


def test_images_of_two_sizes_are_both_read_whole_and_no_name_hides_an_observation(dreamer):
    space = spaces.Dict(
        front=spaces.Box(0, 255, (12, 32, 3), np.uint8),
        wrist=spaces.Box(0, 255, (1, 24, 16), np.uint8),
        log_prices=spaces.Box(-1, 1, (2,)),
    )
    run = dreamer(make_train_env=lambda: Noise(space), epochs=1)
    run.learn()
    spec, seen = run.policy.world.encoder.spec, space.sample()
    image = spec.image({key: torch.tensor(one)[None] for key, one in seen.items()})[0]
    pixels = (image * 255).round().numpy()
    assert np.array_equal(pixels[::2, :, :3], seen["front"])
    assert np.array_equal(pixels[:, ::2, 3], seen["wrist"][0])
    assert spec.vector_width == 2 and run.outcome["gradient_steps"] == 2
    gin.clear_config()
    assert load_policy(run.folder.path).act(seen) in range(3)


def test_a_patch_of_the_image_is_one_cell_of_the_cnns(dreamer):
    image = torch.arange(24).view(1, 2, 4, 3)
    patches = observations._to_patches(image, 2)
    assert patches[0, 0, 1].tolist() == [6, 7, 8, 9, 10, 11, 18, 19, 20, 21, 22, 23]
    assert torch.equal(observations._from_patches(patches, 2), image)

    def seeing(*size):
        return lambda: Noise(spaces.Dict(image=spaces.Box(0, 255, (*size, 3), np.uint8)))

    run = dreamer("DreamerSize.patch = 4", make_train_env=seeing(12, 20), epochs=1)
    run.learn()
    assert len(run.learner.optimizers["optimizer"].state) == len(run.policy.trainable_params)
    truth, predicted = run.policy.predict_images(collate(stored(run.folder.path)[:2]))
    assert predicted.shape == truth.shape
    with pytest.raises(ConfigError, match=r"patch \(4\) must divide .* \(13, 18\)"):
        dreamer(make_train_env=seeing(13, 18), run_name="uneven")


def test_predictions_see_only_actions_after_five_steps(dreamer):
    run = dreamer(make_train_env=lambda: PointGoal(pixels=True, length=9))
    run.collect_new_training_data()
    batch = collate(stored(run.folder.path)[:2])

    def predicted():
        torch.manual_seed(0)
        return run.policy.predict_images(batch)[1]

    first = predicted()
    batch.obs["image"][:, 5:] = 255
    assert torch.equal(predicted(), first)
    batch.actions[:, 6] *= -1
    assert (predicted() != first).flatten(2).any(2)[0].tolist() == [False] * 7 + [True] * 3


def test_an_update_needs_no_host_synchronisation(dreamer):
    agent = dreamer(make_train_env=lambda: Noise(action_space=ACTION_SPACES["box"])).policy
    agent.to("meta")(random_batch([2, 4], "box").to("meta"), log_step=True).backward()
    assert all(parameter.grad is not None for parameter in agent.trainable_params)


@pytest.mark.parametrize(
    ("binding", "env", "message"),
    [
        ("DreamerSize.memory = 30", Noise, "multiple of groups"),
        ("DreamerSize.preset = '3M'", Noise, "one of 'cpu'"),
        ("DreamerAgent.bins = 10", Noise, "must be odd"),
        ("WorldModel.input_keys = 'obz'", Noise, "matches none of"),
        ("WorldModel.input_keys = '('", Noise, "no regular expression"),
        ("Experiment.dloader_workers = 1", Noise, "dloader_workers = 0"),
        ("", lambda: Noise(spaces.Text(5)), "reads no text"),
    ],
)
def test_what_it_cannot_do_is_refused_at_the_start(dreamer, binding, env, message):
    with pytest.raises(ConfigError, match=message):
        dreamer(*filter(None, [binding]), make_train_env=env)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_it_trains_from_pixels_on_a_gpu(dreamer, precision):
    options = {"make_train_env": lambda: PointGoal(True, 9), "mixed_precision": precision}
    run = dreamer(epochs=20, **options)
    run.learn()
    assert run.DEVICE.type == "cuda" and run.outcome["gradient_steps"] > 20


def test_it_has_a_loss_on_held_out_windows_which_changes_nothing(dreamer):
    run, plain = dreamer(val_dataset=StreamDataset([random_batch([2, 4])])), dreamer()
    run.learn()
    plain.learn()
    assert run.outcome["final_evaluation"]["Vector Loss"] > 0
    assert same_weights(run.policy.state_dict(), plain.policy.state_dict())
