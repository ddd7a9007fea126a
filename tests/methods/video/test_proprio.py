import numpy as np
import pytest
import torch
from gymnasium import spaces

from amago_like import load_policy
from amago_like.errors import ConfigError
from amago_like.loading.datasets.base import BatchSize
from amago_like.methods.video import MPC, ClipDataset, ClipStream, RecordedClips, VideoClips
from amago_like.methods.video.clip_data import as_batch
from tests.probes import Slider

NUMBERS = spaces.Box(-np.inf, np.inf, (2,))


class DarkSlider(Slider):
    """Its pictures show nothing. It feels where the bar is, and how many steps are left."""

    observation_space = spaces.Dict(
        {**Slider.observation_space, "proprio": NUMBERS, "goal_proprio": spaces.Box(0, 15, (1,))}
    )

    def observe(self):
        dark = dict.fromkeys(["image", "goal"], np.zeros((16, 16, 3), np.uint8))
        felt = {"proprio": [self.x, self.left], "goal_proprio": [self.goal]}
        return dark | {key: np.float32(value) for key, value in felt.items()}


@pytest.fixture
def dark(video):
    def make(weight, *bindings, **options):
        bindings += ("VideoWorldModel.num_hist = 1", f"VideoWorldModel.proprio_weight = {weight}")
        return video(*bindings, **{"make_train_env": lambda: DarkSlider((6,))} | options)

    return make


def recorded(episodes=10):
    lengths = range(8, 20)  # clips of the same frames would count as one episode
    return ClipDataset(RecordedClips(lambda: DarkSlider(lengths, goals=False), episodes))


def test_its_error_joins_the_loss_and_the_distance_to_the_goal_by_its_weight(dark):
    agent = dark(0.5, dataset=recorded()).policy
    agent.feature_mean.zero_(), agent.feature_std.fill_(1)
    agent.proprio_scales.copy_(torch.tensor([[0, 0], [1, 2]]))
    features = torch.tensor([0.0, 3]).view(1, 2, 1, 1).expand(-1, -1, *agent.feature_mean.shape)
    proprio = torch.tensor([[[0.0, 0], [2, 8]]])
    batch = as_batch({"features": features, "proprio": proprio}, np.zeros((1, 1, 1), np.float32))
    loss, metrics, _ = agent.loss(batch)  # untrained, it repeats the first frame
    assert (metrics["Prediction Loss"], metrics["Proprio Loss"]) == (9, (2**2 + 4**2) / 2)
    assert loss == 9 + 0.5 * 10

    agent.planner = MPC(lambda: lambda cost, start, *_: cost(start[None]), horizon=1, execute=1)
    start, goal = agent._scaled(features[0], proprio[0]).split(1)
    cost = agent._plan(start, torch.zeros(0, 1), torch.zeros(1, 1), goal[0, :, :-1])
    assert cost.item() == pytest.approx(9 + 0.5 * 2**2)  # the goal leaves out the second number


@pytest.mark.probe
@pytest.mark.parametrize(("weight", "lowest", "highest"), [(1, 0.9, 1), (0, 0, 0.5)])
def test_in_the_dark_only_a_model_with_it_reaches_goals(dark, weight, lowest, highest):
    planner = ("MPC.execute = 1", "MPC.frames = 'all'", "CEM.samples = 24", "CEM.elites = 4")
    more = ("CEM.iterations = 2", "Evaluator.final_episodes = 10")
    quick = {"train_batches_per_epoch": 60, "batch_size": 24, "learning_rate": 8e-3, "epochs": 2}
    run = dark(weight, *planner, *more, dataset=recorded(30), **quick)
    run.learn()
    assert lowest <= run.outcome["score"] <= highest
    saved = load_policy(run.folder.path).agent
    assert torch.equal(saved.proprio_scales, run.policy.proprio_scales)


def from_a_loader(folder, proprio):
    frames, actions = torch.zeros(4, 9, 3, 16, 16), torch.arange(8.0).repeat(4, 1)[..., None] / 4
    return ClipStream([{"frames": frames, "actions": actions, "proprio": np.stack([proprio] * 4)}])


def from_video_files(folder, proprio):
    from amago_like.engine import Video

    for episode in range(3):
        Video(np.full((9, 16, 16, 3), 50 * episode, np.uint8)).save(folder / f"{episode}.mp4")
        np.save(folder / f"{episode}.npy", np.arange(8) / 4)
        np.save(folder / f"{episode}.proprio.npy", proprio)
    return ClipDataset(VideoClips(folder))


@pytest.mark.parametrize(
    "source", [from_a_loader, pytest.param(from_video_files, marks=pytest.mark.extras)]
)
def test_it_stays_beside_its_frame_when_frames_are_skipped(dark, tmp_path, source):
    counts = np.arange(9.0).repeat(2).reshape(9, 2)
    run = dark(1, "VideoWorldModel.frame_skip = 2", dataset=source(tmp_path / "data", counts))
    batch = run.data.numbered_batch(BatchSize(4), 0, 0)
    steps = 8 * batch.actions[:, 0, :1]  # the Box is ±2
    torch.testing.assert_close(batch.obs["proprio"][..., 0], steps + torch.tensor([0, 2]))
    with pytest.raises(ConfigError, match=r"needs \(9, 2\) finite numbers .* has \(8, 2\)"):
        dark(1, dataset=source(tmp_path / "data", counts[1:]), run_name="short")


def test_an_env_without_it_is_named(dark):
    with pytest.raises(ConfigError, match="needs a vector 'proprio'"):
        dark(1, make_train_env=Slider)


def test_gradient_descent_plans_with_it(dark):
    search = ("MPC.search_type = @GradientDescent", "GradientDescent.iterations = 2")
    run = dark(1, *search, dataset=recorded(), epochs=1)
    run.learn()
    assert run.outcome["final_evaluation"]["Episodes"] == 2


@pytest.mark.parametrize(("weight", "more"), [(0, []), (1, ["goal_proprio", "proprio"])])
@pytest.mark.parametrize("from_an_env", [False, True])
def test_without_an_env_the_policy_asks_for_what_it_reads(dark, weight, more, from_an_env):
    data = recorded() if from_an_env else from_a_loader(None, np.ones((9, 2)))
    agent = dark(weight, dataset=data, make_train_env=None).policy
    assert sorted(agent.obs_space) == sorted(["goal", "image", *more])
