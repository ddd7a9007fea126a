"""Callbacks that log videos and histograms. Only the main rank does the work."""

import functools
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium.error import DependencyNotInstalled

from amago_like.engine.acting.pools import build_pool
from amago_like.engine.callbacks.base import Callback
from amago_like.engine.games.lineup import games_of
from amago_like.engine.logging.media import Histogram, Picture, Video
from amago_like.envs import EnvPool
from amago_like.envs.games import OneSeat
from amago_like.envs.makers import listed, make_for_filming
from amago_like.errors import ConfigError, import_extra, warn
from amago_like.loading.datasets.base import BatchSize
from amago_like.nets.layers.frames import pictures_in
from amago_like.settings import Size, configurable
from amago_like.system.seeding import borrowed_globals

if TYPE_CHECKING:
    from amago_like.experiment import Experiment


def _showable(frames: np.ndarray) -> np.ndarray:
    """Keep the last three channels if they may be colours, or else the last one as grey."""
    channels = frames.shape[-1]
    return frames[..., -3:] if channels % 3 == 0 else frames[..., -1:]


@configurable("engine")
class EpisodeVideos(Callback):
    """Films one episode played as in training, and one played as in evaluation.

    They are played for the purpose in envs of their own, so the run is the same without them.

    Args:
        max_steps: Steps after which a longer episode's video ends.
        render: Film the env's `render()`, even if an observation is an image.
    """

    at_end = only_observes = True

    def __init__(
        self, every: int | str = "10 minutes", max_steps: Size = 500, render: bool = False
    ) -> None:
        super().__init__(every)
        self.max_steps, self.render = max_steps, render

    def prepare(self, experiment: "Experiment") -> None:
        import_extra("PIL", "report")
        if not experiment.has_env:
            raise ConfigError("EpisodeVideos needs an env, and this run has none.")
        if not experiment.owns_folder:
            return
        for training in (True, False):  # take one frame, to refuse an env that cannot be filmed
            with self._one_env(experiment, training) as envs:
                self._camera(envs)()

    def __call__(self, experiment: "Experiment") -> None:
        if experiment.owns_folder:
            with experiment.progress.clock.evaluating():
                training = self.film(experiment, training=True)
                evaluation = self.film(experiment, training=False)
                experiment.log({"training": training, "evaluation": evaluation}, key="video")

    @contextmanager
    def _one_env(self, run: "Experiment", training: bool) -> Iterator[EnvPool]:
        seed = run.seed_for("video", run.progress.updates, training)
        makers = run.train_makers if training else run.val_makers
        if games_of(run.train_envs):  # a game may prepare to draw only as it is built
            makers = functools.partial(make_for_filming, listed(makers, "The env")[0])
        exploration = run.exploration_wrapper_type if training else None
        with borrowed_globals(seed):
            pool = build_pool(run, makers, "The env", seed, exploration, first_only=True)
            with closing(pool):
                pool.set_exploration_steps(run.progress.steps_per_env)
                self._set_render_mode(pool)
                pool.reset()
                yield pool

    def _set_render_mode(self, envs: EnvPool) -> None:
        """Ask for RGB arrays, since an env that was made from its id has no render mode."""
        (env,) = envs.call("unwrapped")
        modes = getattr(env, "metadata", {}).get("render_modes", ())
        if self._uses_render(envs) and "rgb_array" in modes and env.render_mode is None:
            env.render_mode = "rgb_array"

    def _uses_render(self, envs: EnvPool) -> bool:
        return self.render or not pictures_in(envs.single_observation_space)

    def _camera(self, envs: EnvPool) -> Callable[[], np.ndarray]:
        """Return a function that gives the env's current frame."""

        def rendered() -> np.ndarray:
            try:
                (frame,) = envs.render()
            except (NotImplementedError, DependencyNotInstalled) as error:
                raise ConfigError(f"EpisodeVideos cannot render the env: {error!r}") from error
            frame = frame[0] if isinstance(frame, tuple | list) else frame  # a vector env's
            if not (isinstance(frame, np.ndarray) and frame.ndim == 3 and frame.dtype == np.uint8):
                raise ConfigError(
                    "EpisodeVideos needs an image observation, or an env whose render() gives one. "
                    "Make it with render_mode='rgb_array'."
                )
            return frame[..., :3].copy()

        if self._uses_render(envs):
            return rendered
        pictures = pictures_in(envs.single_observation_space)
        key = "image" if "image" in pictures else next(iter(pictures))
        read = pictures[key]
        return lambda: _showable(read(torch.tensor(envs.obs[key][:1]))[0].numpy())

    def film(self, run: "Experiment", training: bool) -> Video:
        """Play one episode in a new env, as in training or as in evaluation."""
        with self._one_env(run, training) as envs:
            camera = self._camera(envs)
            frames = [camera()]

            def after_move() -> None:
                frame = camera()
                # Where all move at once, only the last seat's move changes the picture.
                if not np.array_equal(frame, frames[-1]):
                    frames.append(frame)

            games = [game for game in games_of(envs) if isinstance(game, OneSeat)]
            films_moves = bool(games) and self._uses_render(envs)
            if films_moves:
                games[0].after_move = after_move

            def after_step() -> bool:
                if envs.time_idxs[0, 0] == 0:  # the env already shows the next episode
                    return True
                if not films_moves:
                    frames.append(camera())
                return bool(run.stopper.request)

            sample = run.sample_actions_train if training else run.evaluator.samples_actions
            run.rollouts.run(envs, self.max_steps, None, sample, after_step)
        return Video(np.stack(frames))


@configurable("engine")
class PredictionVideos(Callback):
    """Films a world model's predictions of some windows, with the truth and the difference.

    It uses held-out data if there is any. The first window is also laid out as a picture.
    For an agent that cannot predict images, it says so at start-up and does nothing.

    Args:
        windows: The number of windows, which are shown side by side.
    """

    at_end = only_observes = True

    def __init__(self, every: int | str = "10 minutes", windows: Size = 6) -> None:
        super().__init__(every)
        self.windows = windows

    def prepare(self, experiment: "Experiment") -> None:
        reason = experiment.policy.why_no_predictions()
        if not reason:
            import_extra("PIL", "report")
        elif experiment.owns_folder:
            warn(f"There will be no videos of predictions: {reason}.")

    def __call__(self, experiment: "Experiment") -> None:
        agent, held_out = experiment.policy, experiment.held_out_data
        data = experiment.data if held_out is None else held_out
        if not experiment.owns_folder or agent.why_no_predictions() or not data.ready_for_training:
            return
        seed = experiment.seed_for("predictions", experiment.progress.updates)
        with experiment.progress.clock.evaluating(), borrowed_globals(seed), torch.no_grad():
            batch = data.batch_to_show(BatchSize(self.windows), seed).to(experiment.DEVICE)
            with experiment.caster():
                truth, model = agent.eval().predict_images(batch)
            tiles = (truth, model, (model - truth + 1) / 2)
            stacked = torch.cat([F.pad(t, (0, 0, 0, 1, 0, 1), value=1) for t in tiles], dim=2)
            windows = _showable((stacked * 255).round().byte().cpu().numpy())
            video = Video(np.concatenate(windows, axis=2), 4)
            strip = Picture(np.concatenate(windows[0], axis=1))
            experiment.log({"prediction": video, "prediction frames": strip}, key="video")


@configurable("engine")
class ParameterHistograms(Callback):
    """Logs a histogram of each trainable tensor.

    Args:
        bins: The number of equal-width bins in each histogram.
    """

    only_observes = True

    def __init__(self, every: int | str = "10 minutes", bins: Size = 32) -> None:
        super().__init__(every)
        self.bins = bins

    def __call__(self, experiment: "Experiment") -> None:
        if not experiment.owns_folder:
            return
        histograms = {}
        for name, parameter in experiment.policy.named_parameters():
            if parameter.requires_grad:
                values = parameter.detach().cpu().double().numpy()
                counts, edges = np.histogram(values[np.isfinite(values)], self.bins)
                histograms[name] = Histogram(counts.tolist(), edges.tolist())
        experiment.log(histograms, key="parameters")
