import gin
import numpy as np
import pytest
from PIL import Image, ImageSequence

from amago_like.engine import EpisodeVideos, EvaluationSuite, ParameterHistograms, PredictionVideos
from amago_like.envs.builtin.point import PointGoal
from amago_like.errors import AmagoWarning, ConfigError
from amago_like.methods.dreamer import DreamerAgent
from tests.probes import Counter
from tests.support import metric_rows, same_weights


class Drawn(Counter):
    """Like an env made from its id, it draws only once it is given a mode."""

    metadata = {"render_modes": ["rgb_array"]}

    def render(self):
        return np.full((4, 6, 3), 10 * self.t, np.uint8) if self.render_mode else None


def frames_of(run, key):
    with Image.open(run.folder.path / metric_rows(run.folder.path, key)[-1][key]) as video:
        return np.stack([np.array(one.convert("RGB")) for one in ImageSequence.Iterator(video)])


def test_videos_show_one_episode_of_each_kind_and_leave_the_run_as_it_was(experiment):
    envs = {"make_train_env": lambda: Drawn([4]), "make_val_env": lambda: Drawn([30])}
    plain = experiment(**envs)
    filmed = experiment(callbacks=[EpisodeVideos("200 frames", max_steps=6)], **envs)
    for run in (plain, filmed):
        run.learn()
    assert frames_of(filmed, "video/training")[:, 0, 0, 0].tolist() == [0, 10, 20, 30]
    assert frames_of(filmed, "video/evaluation").shape == (7, 128, 192, 3)
    times = [row["total_frames"] for row in metric_rows(filmed.folder.path, "video/training")]
    assert times == [100, 200, 300]
    assert same_weights(plain.policy.state_dict(), filmed.policy.state_dict())


def test_a_subclass_that_changes_any_method_must_declare_again_that_it_only_observes():
    class Steering:
        def after_update(self, experiment):
            experiment.train_envs.call("steer")

    class Mixed(Steering, EvaluationSuite):
        pass

    class Changed(EvaluationSuite):
        def evaluate(self, run):
            return {}

    class Declared(Changed):
        only_observes = True

    assert Declared.only_observes and not Mixed.only_observes and not Changed.only_observes


def test_an_env_with_nothing_to_film_is_refused_at_the_start(experiment):
    with pytest.raises(ConfigError, match="EpisodeVideos cannot render"):
        experiment(callbacks=[EpisodeVideos()])


def test_an_agent_without_a_decoder_says_so_and_trains(experiment):
    bindings = ("DreamerSize.preset = 'cpu'", "WorldModel.decoder = False")
    options = {"agent_type": DreamerAgent, "epochs": 1, "train_batches_per_epoch": 1}
    with pytest.warns(AmagoWarning, match="no videos of predictions: the world model has no dec"):
        run = experiment(*bindings, callbacks=[PredictionVideos(1)], **options)
    run.learn()
    assert run.outcome["gradient_steps"] == 1 and not (run.folder.path / "videos").exists()


def test_videos_and_histograms_reach_the_folder_and_wandb(experiment):
    import wandb

    gin.parse_config("DreamerSize.preset = 'cpu'")
    run = experiment(
        agent_type=DreamerAgent,
        make_train_env=lambda: PointGoal(pixels=True, length=8),
        callbacks=[EpisodeVideos(1), PredictionVideos(1, windows=3), ParameterHistograms(1)],
        epochs=1,
        train_batches_per_epoch=1,
        log_to_wandb=True,
    )
    run.learn()
    assert frames_of(run, "video/prediction").shape == (9, 2 * 3 * 17, 2 * 3 * 17, 3)
    assert frames_of(run, "video/evaluation")[..., 1].max() > 200
    assert wandb.run.summary["video/prediction"]["_type"] == "video-file"
    key = "parameters/actor.0.linear.weight"
    (row,) = metric_rows(run.folder.path, key)
    assert sum(row[key]["counts"]) == 64 * 192 == sum(wandb.run.summary[key]["values"])
    assert not any("slow_critic" in name for name in row)
