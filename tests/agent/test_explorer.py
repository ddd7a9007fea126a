"""The explorer and its counts: by hand, and on a task that random play does not solve."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import amago_like
from amago_like.agent import Explorer
from amago_like.nets.visit_counts import VisitCounts

OBSERVATIONS = {
    "vector": spaces.Box(-1, 1, (3,)),
    "category": spaces.Discrete(500),
    "grid": spaces.Box(0, 10, (7, 7, 3), np.uint8),
    "image": spaces.Box(0, 255, (64, 64, 3), np.uint8),
}


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_novelty_is_one_over_the_root_of_the_count_and_zero_for_standing_still(name):
    space = OBSERVATIONS[name]
    space.seed(0)
    common, rare = (torch.as_tensor(space.sample()) for _ in range(2))
    counts = VisitCounts(spaces.Dict(seen=space))
    visits = torch.stack([rare, *[common] * 8, rare, rare])
    novelty = counts({"seen": visits}, torch.ones(11, dtype=torch.bool))
    assert novelty.tolist() == pytest.approx([0, 1 / 3, *[0] * 7, 1 / 2, 0])


def test_the_best_action_is_chosen_part_by_part_among_the_legal_ones():
    parts = [spaces.Discrete(3), spaces.Box(-1, 1, (2,)), spaces.MultiBinary(2)]
    explorer = Explorer(spaces.Dict(seen=OBSERVATIONS["vector"]), spaces.Tuple(parts), 4)
    with torch.no_grad():
        explorer.net.output.bias[1:] = torch.tensor([1.0, 3, 2, -0.1, 0.2, 5, -5])
    states = torch.zeros(1, 4)
    assert explorer.act(states, None).tolist() == [[0, 1, 0, -1, 1, 1, 0]]
    legal = torch.tensor([[1, 0, 1, 1, 0, 0, 1]])  # the first bit must be 0, and the second 1
    assert explorer.act(states, legal).tolist() == [[0, 0, 1, -1, 1, 0, 1]]


class Lock(gym.Env):
    """Pays 1 for twelve right choices in a row, each of three. A wrong one ends the episode."""

    LENGTH = 12
    observation_space, action_space = spaces.Discrete(LENGTH + 1), spaces.Discrete(3)
    code = np.random.default_rng(0).integers(3, size=LENGTH)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return 0, {}

    def step(self, action):
        right = bool(action == self.code[self.place])
        self.place += right
        opened = self.place == self.LENGTH
        return self.place, float(opened), opened or not right, False, {}


@pytest.mark.extras
@pytest.mark.probe
@pytest.mark.parametrize("explores", [True, False])
def test_a_reward_that_random_play_misses_is_found_and_the_score_has_no_bonus(
    explores, tmp_path, probe_seed
):
    settings = {"Agent.explorer": explores, "budget": "416 updates", "val_interval": None}
    settings |= {"batch_timesteps": 128, "Evaluator.final_episodes": 8, "sample_actions_val": False}
    run = amago_like.train(Lock, settings=settings, run_dir=tmp_path, seed=probe_seed)
    assert run.score == explores
