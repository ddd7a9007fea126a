"""`init_from` takes its source's architecture, and matches inputs and outputs by name."""

import functools

import numpy as np
import pytest
import torch
from gymnasium import Env, spaces

from amago_like import load_policy, train
from amago_like.errors import AmagoWarning
from tests.methods.presets import DREAMER, PPO
from tests.support import TINY

AUTO = ("Experiment.agent_type = @AutoAgent",)
PICTURE = spaces.Box(0, 255, (16, 16, 3), np.uint8)
FAR = spaces.Box(1e6, 1e6 + 9, (2,), np.float64)
SEEN = {"m": FAR, "day": spaces.Discrete(3), "z": spaces.Box(-1, 1, (2,))}
MOVES = [("push", spaces.Box(-1, 1, (2,))), ("gear", spaces.Discrete(3))]


class Shows(Env):
    def __init__(self, seen, actions):
        self.observation_space, self.action_space = spaces.Dict(seen), actions

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), self.steps % 2, self.steps == 5, False, {}


def moved(experiment, method, before, after, said):
    """The policies of a run that has trained, and of one that has only started from it."""
    source = experiment(*method, make_train_env=functools.partial(Shows, *before), epochs=2)
    source.learn()
    for weight in source.policy.trainable_params:  # so that every input matters
        weight.data += 0.3 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    source.write_latest_policy()
    with pytest.warns(AmagoWarning, match=said) as caught:
        run = experiment(
            *method, make_train_env=functools.partial(Shows, *after), init_from=source.folder.path
        )
    assert "afresh" not in str(caught[0].message)
    run.write_latest_policy()
    return run, load_policy(source.folder.path), load_policy(run.folder.path)


@pytest.mark.parametrize(
    "method", [(), AUTO, PPO, DREAMER], ids=["agent", "auto", "ppo", "dreamer"]
)
def test_a_new_sensor_changes_no_action_until_it_is_learned(experiment, method):
    actions = spaces.Box(-1, 1, (2,))
    more = SEEN | {
        "a": spaces.Box(0, 50, (1,)),
        "day": spaces.Discrete(4),
        "z": spaces.Box(-1, 1, (3,)),
    }
    said = "(?s)'a' is new.*'day' was Discrete.3.*'z' was Box"
    run, old, new = moved(experiment, method, (SEEN, actions), (more, actions), said)
    taken = []
    for step in range(8):
        seen = spaces.Dict(more, seed=step).sample() | {"day": step % 3}
        taken.append(new.act(seen, step % 2))
        wanted = old.act({"m": seen["m"], "day": seen["day"], "z": seen["z"][:2]}, step % 2)
        np.testing.assert_allclose(taken[-1], wanted, atol=1e-4)
    assert np.std(taken, 0).max() > 1e-3
    run.learn()
    if method is not DREAMER:
        assert 15 < run.policy.tstep_encoder.in_norm.mu[0] < 35  # its scale is known at once


def test_a_camera_keeps_its_network_when_another_sorts_before_it(experiment):
    actions, seen = spaces.Box(-1, 1, (1,)), {"rear": PICTURE}
    source = experiment(make_train_env=functools.partial(Shows, seen, actions), epochs=1)
    source.learn()
    with pytest.warns(AmagoWarning, match=r"(?s)'front' is new.*afresh: \S*extractors.0"):
        maker = functools.partial(Shows, seen | {"front": PICTURE}, actions)
        run = experiment(make_train_env=maker, init_from=source.folder.path)
    run.write_latest_policy()
    both = run.train_envs.shape.observation_space.sample()
    acted = (load_policy(one.folder.path).act(both) for one in (source, run))
    np.testing.assert_allclose(*acted, atol=1e-5)


@pytest.mark.parametrize("method", [(), PPO], ids=["agent", "ppo"])
def test_actions_in_another_order_stay_the_same(experiment, method):
    orders = [(SEEN, spaces.Dict(parts)) for parts in (MOVES, MOVES[::-1])]
    _, old, new = moved(experiment, method, *orders, "another order")
    for step in range(6):
        seen = spaces.Dict(SEEN, seed=step).sample()
        torch.testing.assert_close(new.act(seen, 1), old.act(seen, 1), atol=1e-4, rtol=0)


def test_a_new_choice_leaves_the_others_their_values(experiment):
    choices = [(SEEN, spaces.Discrete(n)) for n in (3, 4)]
    _, old, new = moved(experiment, AUTO, *choices, r"was Discrete.3., and is Discrete.4")
    states = torch.randn(1, 2, old.agent.state_dim)
    for head in (
        lambda x: x.critics.action_values(states),
        lambda x: x.actor.outputs(states, None),
    ):
        torch.testing.assert_close(head(new.agent)[..., :-1], head(old.agent))


def test_new_bounds_are_listed(experiment):
    bounds = [(SEEN, spaces.Box(0, high, (1,))) for high in (1, 2)]
    _, old, new = moved(experiment, (), *bounds, "stretched to the new bounds")
    seen = spaces.Dict(SEEN, seed=0).sample()
    np.testing.assert_allclose(new.act(seen), 2 * old.act(seen), rtol=1e-5)


@pytest.mark.parametrize("exported", [False, True])
def test_the_architecture_comes_from_the_source_and_is_remembered(tmp_path, exported):
    own = {"traj_encoder_type": "gru", "GRUTrajEncoder.d_hidden": 7, "Actor.activation": "silu"}
    own |= {"Agent.num_critics": 3, "Agent.gamma": 0.5, "epochs": 1}
    source = train("CartPole-v1", config=TINY, settings=own, run_dir=tmp_path / "a")
    place = source.export(tmp_path / "out") if exported else source.path
    brief = {"epochs": 0, "Evaluator.final_episodes": 1}
    run = train("CartPole-v1", init_from=place, settings=brief, run_dir=tmp_path / "b")
    stored, adopted = (one.policy().agent.state_dict() for one in (source, run))
    time_limit = {"reward_model.latest_time": torch.tensor(0)}  # which each run finds for itself
    torch.testing.assert_close(stored | time_limit, adopted)
    agent = train(run_dir=run, resume=True, settings={"epochs": 1}).policy().agent
    assert agent.actor.mlp.activation is torch.nn.functional.silu and agent.gammas[-1] != 0.5
