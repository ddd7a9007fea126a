import torch

from amago_like.contract import StepInput


def test_only_the_env_that_the_mask_marks_drops_its_plan(dagger):
    agent = dagger("DiffusionPlanner.replan_every = 3").policy
    agent.plan = lambda obs, rl2s, sample: torch.tensor([[0, 1, 1, 0]]).repeat(len(rl2s), 1)
    step = StepInput({"observation": torch.zeros(2, 1, 1)}, torch.zeros(2, 1, 3), None)
    state, taken = agent.init_hidden_state(2, torch.device("cpu")), []
    for is_first in torch.tensor([(1, 1), (1, 0), (0, 0), (0, 0)], dtype=torch.bool):
        action, state, _ = agent.act(step, state, is_first)
        taken.append(action.flatten().tolist())
    assert taken == [[0, 0], [0, 1], [1, 1], [1, 0]]
