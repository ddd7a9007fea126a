import numpy as np
import pytest
import torch
from gymnasium import spaces

from amago_like import get_traj_encoder_cls, load_policy
from amago_like.envs.builtin.fog_maze import FogMaze
from amago_like.errors import ConfigError
from amago_like.loading import StreamDataset
from amago_like.methods.dagger import CloningAgent, GridTstepEncoder, MapEncoder
from tests.probes import Noise, Recall
from tests.support import collate, random_trajectory, same_weights

RL2 = spaces.Box(-1, 1, (5,))
MAZE = (
    *("Experiment.make_train_env = @FogMaze", "FogMaze.size = 5", "FogMaze.max_steps = 12"),
    *("DAgger.oracle_type = @ExploringOracle", "Evaluator.metric = 'Success'"),
    *("Experiment.tstep_encoder_type = @GridTstepEncoder", "GridTstepEncoder.side = 3"),
    *("GridTstepEncoder.channels = [16]", "GridTstepEncoder.d_output = 32"),
    *("DiffusionPlanner.use_map = True", "MapEncoder.channels = 8", "MapEncoder.tokens = (1, 1)"),
    *("MapEncoder.goal_id = 1", "Evaluator.final_episodes = 60", "DAgger.demonstrations = 60"),
    *("DiffusionPlanner.replan_every = 1", "Experiment.parallel_actors = 20"),
)
QUICK = {"ckpt_interval": None, "learning_rate": 5e-3, "batch_size": 48, "log_interval": 50}


def grid_space(high):
    ids = spaces.Box(0, high, (3, 4), np.int16)
    return spaces.Dict(map=ids, heat=spaces.Box(0, 99, (3, 4)), position=spaces.Box(0, 3, (2,)))


@pytest.mark.parametrize("high", [12, 5999])
def test_the_square_is_centred_on_the_agent_and_padded_as_told(high):
    encoder = GridTstepEncoder(grid_space(high), RL2, side=3, outside_id=12)
    cells = torch.arange(12).view(1, 3, 4)
    obs = {"map": cells.short(), "heat": cells + 1.0, "position": torch.tensor([[0, 3]])}
    squares = encoder.crops(obs)
    assert squares["map"][0].tolist() == [[12, 12, 12], [2, 3, 12], [6, 7, 12]]
    assert squares["heat"][0].tolist() == [[0, 0, 0], [3, 4, 0], [7, 8, 0]]
    assert encoder({k: v[None] for k, v in obs.items()}, torch.zeros(1, 1, 5)).shape == (1, 1, 256)
    with pytest.raises(ConfigError, match="no key 'map'"):
        GridTstepEncoder(spaces.Dict(observation=RL2), RL2)


def test_the_goal_loss_counts_only_rows_that_show_the_goal():
    encoder = MapEncoder(grid_space(3), 8, goal_id=1)
    for parameter in encoder.goal_head[-1].parameters():
        torch.nn.init.zeros_(parameter)
    obs = {"map": torch.zeros(2, 3, 4).short(), "heat": torch.zeros(2, 3, 4)}
    obs["position"] = torch.tensor([[1, 0], [0, 0]])
    nothing = encoder.goal_loss(encoder(obs), obs)
    assert nothing.item() == 0 and nothing.requires_grad
    obs["map"][0, 0, 3] = 1
    wanted = ((np.log(2) / 2) ** 2 + (np.log(4) / 2) ** 2) / 2
    assert encoder.goal_loss(encoder(obs), obs).item() == pytest.approx(wanted)
    assert encoder.gated(torch.ones(1)).item() == pytest.approx(0.0474, abs=1e-4)


def test_it_replans_on_time_at_a_plans_end_and_after_a_reset(dagger):
    agent, asked = dagger("DiffusionPlanner.replan_every = 3").policy, []

    def plan(obs, rl2s, sample):
        asked.append(rows := obs["observation"][:, 0].long().tolist())
        return torch.tensor([[0, 1, 1, 0], [1, agent.end, 0, 0]])[rows]

    agent.plan, state, taken = plan, None, []
    obs = {"observation": torch.tensor([[[0.0]], [[1.0]]])}
    for step in range(5):
        actions, state = agent.get_actions(obs, torch.zeros(2, 1, 3), None, state)
        taken.append(actions[:, 0, 0].tolist())
        state = agent.reset_hidden_state(state, np.array([step == 3, False]))
    assert taken == [[0, 1], [1, 1], [1, 1], [0, 1], [0, 1]]
    assert asked == [[0, 1], [1], [1], [0, 1], [0, 1]]


def test_a_plan_never_begins_with_its_end(dagger):
    agent = dagger().policy.eval()
    agent.head.bias.data[agent.end] = 100
    for sample in (True, False):
        plans = agent.plan({"observation": torch.ones(50, 1)}, torch.zeros(50, 3), sample)
        assert (plans[:, 0] < agent.end).all() and (plans[:, 1:] == agent.end).all()


@pytest.mark.probe
def test_a_maze_is_cloned_offline_and_dagger_starts_from_there(dagger):
    # It stops at its target, which takes 1 to 8 epochs, depending on the seed.
    offline = {"train_timesteps_per_epoch": 0, "train_batches_per_epoch": 50, "epochs": 20}
    run = dagger(*MAZE, **QUICK, **offline, target_score=0.9, val_interval=1)
    assert run.evaluate_final()["Average Success in FogMaze"] < 0.6
    run.learn()
    assert run.outcome["score"] >= 0.9 and not len(run.data.store.fifo)
    warm = dagger(*MAZE, init_from=run.folder.path)
    assert same_weights(warm.policy.state_dict(), run.policy.state_dict())
    assert load_policy(run.folder.path).act(FogMaze(5).reset(seed=0)[0]) in range(4)


@pytest.mark.probe
@pytest.mark.parametrize(("encoder", "learns"), [("transformer", True), ("ff", False)])
def test_the_sequence_agent_learns_recall_from_labels_if_it_has_memory(dagger, encoder, learns):
    run = dagger(
        *("DAgger.oracle_type = @RecallOracle", "DAgger.labels = 'states'", "DAgger.beta = 0"),
        *("TstepEncoder.hide_rl2s = True", "Evaluator.final_episodes = 100"),
        agent_type=CloningAgent,
        traj_encoder_type=get_traj_encoder_cls(encoder),
        make_train_env=Recall,
        train_batches_per_epoch=20,
        sample_actions_val=False,
        **QUICK,
    )
    run.learn()
    assert run.outcome["score"] >= 0.95 if learns else run.outcome["score"] < 0.7


def test_plans_are_read_from_the_windows_of_any_held_out_dataset(dagger):
    episodes = [random_trajectory(2), random_trajectory(1, terminated=False), random_trajectory(6)]
    batch = collate(episodes)
    run = dagger(make_train_env=Noise, val_dataset=StreamDataset([batch]))
    a, b, c = (episode.actions.argmax(1).tolist() for episode in episodes)
    assert run.policy._plans_in(batch).tolist() == [[*a, 3, 3], [*b, -1, -1, -1], c[:4]]
    assert run.evaluator.held_out()["Diffusion Loss"] > 0
