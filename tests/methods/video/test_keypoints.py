import math

import numpy as np
import pytest
import torch

from amago_like import load_policy
from amago_like.errors import ConfigError
from amago_like.loading.datasets.base import BatchSize
from amago_like.methods.video import ClipDataset, Keypoints, RecordedClips
from tests.probes import Slider

POINTS = ("VideoWorldModel.keypoints = 1", "VideoWorldModel.num_hist = 1", "Keypoints.width = 8")


def test_a_point_is_the_mean_place_of_its_heatmap():
    points = Keypoints(1, grid=3, channels=1, width=1, layers=0)
    for name, parameter in points.named_parameters():
        parameter.data.fill_(name.endswith("weight"))
    features = torch.zeros(2, 3, 3)
    features[0, 0, 2] = features[1, 2, 0] = features[1, 2, 1] = 50
    found = points(features.view(2, 9, 1)) / math.sqrt(3)
    torch.testing.assert_close(found, torch.tensor([[[-1, 1]], [[1, -0.5]]]))


def test_the_loss_compares_a_frames_successor_with_those_of_other_clips():
    points = Keypoints(1, grid=2, channels=1)
    points.log_sharpness.data.fill_(math.log(0.5))
    windows = torch.tensor([[[0.0, 0], [3, 4]], [[3, 3], [6, 8]]])[:, :, None]
    own, other = (5, math.hypot(3, 5)), (10, 1)
    expected = np.log1p(np.exp(0.5 * np.subtract(own, other))).mean()
    assert points.loss(windows).item() == pytest.approx(expected, abs=1e-4)
    assert points.loss(torch.zeros(7, 3, 1, 2)).item() == pytest.approx(math.log(7))


def test_only_their_own_loss_moves_them(video):
    run = video(*POINTS, "VideoWorldModel.decoder = True")
    agent, batch = run.policy, run.data.numbered_batch(BatchSize(4), 0, 0)
    weights = list(agent.keypoints.parameters())
    loss, metrics, _ = agent.loss(batch)
    own = torch.autograd.grad(metrics["Keypoint Loss"], weights, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, weights), own)
    truth, predicted = agent.predict_images(batch)
    assert predicted.shape == truth.shape


@pytest.mark.parametrize(
    ("binding", "options", "said"),
    [("PixelEncoder.patch = 8", {}, "2x2"), ("", {"batch_size": 1}, "batch_size over 1")],
)
def test_what_they_could_not_learn_from_is_refused(video, binding, options, said):
    with pytest.raises(ConfigError, match=said):
        video(*POINTS, binding, **options).learn()


class FlickeringSlider(Slider):
    """The bar is faint, and a brighter one jumps about at random in another colour."""

    def observe(self):
        seen = {key: picture // 8 for key, picture in super().observe().items()}
        for picture in seen.values():
            picture[..., 0] = self.picture(self.np_random.uniform(0, 15))[..., 0]
        return seen


@pytest.mark.probe
@pytest.mark.parametrize(("count", "lowest", "highest"), [(1, 0.85, 1), (0, 0, 0.7)])
def test_they_follow_the_slow_thing_where_whole_features_mislead(video, count, lowest, highest):
    planner = ("MPC.execute = 1", "MPC.frames = 'all'", "CEM.samples = 24", "CEM.elites = 4")
    more = ("CEM.iterations = 2", "Evaluator.final_episodes = 20", "PixelEncoder.patch = 2")
    clips = ClipDataset(RecordedClips(lambda: FlickeringSlider(goals=False), 40))
    run = video(
        *(*POINTS, f"VideoWorldModel.keypoints = {count}", *planner, *more),
        make_train_env=lambda: FlickeringSlider((6,)),
        dataset=clips,
        train_batches_per_epoch=100,
        batch_size=24,
        learning_rate=1e-2,
        epochs=2,
    )
    run.learn()
    assert lowest <= run.outcome["score"] <= highest
    saved = load_policy(run.folder.path).agent
    torch.testing.assert_close(saved.state_dict(), run.policy.state_dict())
