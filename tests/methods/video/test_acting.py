import pytest
import torch

from amago_like import Run
from amago_like.contract import StepInput
from amago_like.methods.video import MPC
from amago_like.methods.video.clip_data import as_batch
from tests.probes import Slider


@pytest.fixture
def agent(video):
    run = video("VideoWorldModel.num_hist = 3")
    run.policy.action_scales.copy_(torch.tensor([[0.0], [1], [-1], [1]]))
    return run.policy


def counting_planner(horizon, execute):
    """Each plan is 0.1, 0.2 and so on."""

    def search(cost, start, low, high):
        return 0.1 * torch.arange(1.0, 1 + len(start))[:, None]

    return MPC(lambda: search, horizon, execute)


def play(agent, state, resets):
    frames = torch.zeros(2, 1, 16, 16, 3, dtype=torch.uint8)
    step = StepInput({"image": frames, "goal": frames}, torch.zeros(2, 1, 2), torch.zeros(2, 1, 1))
    taken = []
    for is_first in torch.tensor(resets, dtype=torch.bool):
        action, state, extras = agent.act(step, state, is_first)
        taken.append((10 * action.flatten()).round().tolist())
        assert extras == {}
    return taken, state


def test_the_mask_resets_one_env_and_the_state_keeps_its_shapes(agent):
    agent.planner = counting_planner(4, 3)
    first = agent.init_hidden_state(2, torch.device("cpu"))
    taken, last = play(agent, first, [(1, 1), (0, 0), (1, 0), (0, 0), (0, 0)])
    assert taken == [[1, 1], [2, 2], [1, 3], [2, 1], [3, 2]]
    assert [x.shape for x in last] == [x.shape for x in first]
    assert not any(x.any() for x in agent.reset_state(last, torch.tensor([True, True])))


@pytest.mark.parametrize("horizon", [2, 5])
def test_a_state_outlives_its_planner(agent, horizon):
    state = agent.init_hidden_state(2, torch.device("cpu"))
    agent.planner = counting_planner(horizon, horizon)
    taken, _ = play(agent, state, [(0, 0)] * (horizon + 1))
    assert [row[0] for row in taken] == [*range(1, horizon + 1), 1]


def test_the_loss_returns_its_metrics(agent):
    steps = torch.tensor([0.0, 1, 4]).view(1, 3, 1, 1) * agent.feature_std + agent.feature_mean
    loss, metrics, updates = agent.loss(as_batch({"features": steps}, torch.zeros(1, 2, 1).numpy()))
    assert loss.item() == metrics["Prediction Loss"].item() == pytest.approx(5, rel=1e-4)
    assert updates == agent.update_info == {}


def test_few_goals_reached_are_not_taken_for_a_fall_in_skill(video):
    quick = {"train_batches_per_epoch": 20, "learning_rate": 5e-3, "epochs": 2, "val_interval": 1}
    run = video(make_train_env=lambda: Slider((1,)), **quick)  # too short to reach any
    run.learn()
    assert run.outcome["score"] == 0 and run.outcome["final_evaluation"]["Skill"] > 0.1
    assert not Run(run.folder.path).findings
