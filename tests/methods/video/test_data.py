import gin
import numpy as np
import pytest
import torch
from gymnasium import spaces

from amago_like import load_policy
from amago_like.errors import AmagoWarning, ConfigError
from amago_like.loading import DemonstrationWriter, TrajectoryWriter, export_to_minari
from amago_like.loading.datasets.base import BatchSize
from amago_like.methods.video import (
    ClipDataset,
    ClipStream,
    MinariClips,
    PixelEncoder,
    RecordedClips,
    TrajectoryClips,
    VideoClips,
)
from amago_like.trajectory import Trajectory, build_rl2s
from tests.probes import Slider


def counter_frames(episode, start, stop):
    """Red tells the episode, and green the step."""
    frames = np.zeros((stop - start, 16, 16, 3), np.uint8)
    frames[..., 0], frames[..., 1] = 10 * episode, 10 * np.arange(start, stop)[:, None, None]
    return frames


def counter_piece(episode, start, stop, **facts):
    """Action t is t / 100."""
    rl2s = build_rl2s(np.zeros(stop - start - 1), np.arange(start, stop - 1)[:, None] / 100)
    obs = dict.fromkeys(["image", "goal"], counter_frames(episode, start, stop))
    return Trajectory(obs, rl2s, start_time=start, **facts)


@pytest.fixture
def folder(tmp_path):
    def write(lengths, cut_at=None):
        with TrajectoryWriter(tmp_path / "clips") as writer:
            for episode, length in enumerate(lengths):
                if cut_at:
                    writer.write([counter_piece(episode, 0, cut_at + 1)])
                writer.write([counter_piece(episode, cut_at or 0, length, truncated=True)])
        return tmp_path / "clips"

    return write


@pytest.fixture
def offline(video, tmp_path):
    """A run without an env."""

    def make(source, *bindings, **settings):
        data = ClipDataset(source, cache_dir=tmp_path / "cache", **settings)
        return video(*bindings, dataset=data, make_train_env=None)

    return make


def read(batch):
    """(B, L) episodes and steps, from the features."""
    pixels = batch.obs["features"][:, :, 0].float() * 25.5
    return pixels[..., 0].round().long(), pixels[..., 16].round().long()


@pytest.mark.parametrize("memory_bytes", [0, 10**9])
def test_windows_are_aligned_skip_frames_and_visit_each_clip_once_a_pass(
    offline, folder, memory_bytes
):
    source, skip = TrajectoryClips(folder([5, 8, 11, 6, 9])), "VideoWorldModel.frame_skip = 2"
    run = offline(source, skip, held_out_share=0, memory_bytes=memory_bytes)
    batches = [run.data.numbered_batch(BatchSize(5), 0, number) for number in range(30)]
    for batch in batches:
        episodes, steps = read(batch)
        assert sorted(episodes[:, 0].tolist()) == [0, 1, 2, 3, 4] and not episodes.diff().any()
        assert (steps.diff() == 2).all()
        torch.testing.assert_close(batch.actions, (steps[:, :-1, None] + torch.arange(2)) / 100)
    firsts = {(e[0].item(), s[0].item()) for b in batches for e, s in zip(*read(b), strict=True)}
    assert {step for episode, step in firsts if episode == 2} == {0, 2, 4, 6}
    assert len({tuple(read(batch)[0][:, 0].tolist()) for batch in batches}) > 10


def test_validation_strides_over_held_out_episodes(offline, folder):
    run = offline(TrajectoryClips(folder([11] * 4)), "VideoWorldModel.num_hist = 3")
    batches = list(run.data.held_out_batches(BatchSize(2), 99))
    episodes, steps = (torch.cat(part) for part in zip(*map(read, batches), strict=True))
    assert sorted(steps[:, 0].tolist()) == [0, 3, 6] and len(episodes.unique()) == 1
    assert episodes[0, 0] not in read(run.data.sample_batch(BatchSize(30), 0))[0]
    run.learn()
    final = run.outcome["final_evaluation"]
    assert final["Held-out Windows"] == 3 and run.outcome["score"] == final["Skill"]
    frame = counter_frames(0, 0, 1)[0]
    assert load_policy(run.folder.path).act({"image": frame, "goal": frame}).shape == (1,)


def test_the_pieces_of_an_episode_stay_on_one_side(offline, folder):
    data = offline(TrajectoryClips(folder([12] * 10, cut_at=5)), held_out_share=0.5).data
    unseen = read(next(data.held_out_batches(BatchSize(999), 1)))[0].unique().tolist()
    trained = read(data.sample_batch(BatchSize(10), 0))[0].unique().tolist()
    assert len(unseen) == 5 and sorted(unseen + trained) == list(range(10))


def test_short_clips_are_named_with_both_numbers(offline, folder):
    source = TrajectoryClips(folder([9, 2, 9]))
    named = r"safetensors \(trajectory 1\) has 2 frames, but a window needs 3"
    with pytest.warns(AmagoWarning, match=named):
        offline(source)
    with pytest.raises(ConfigError, match="has 9 frames, but a window needs 11. No clip is long"):
        offline(source, "VideoWorldModel.frame_skip = 5")
    with pytest.raises(ConfigError, match="found no clips in nowhere"):
        offline(TrajectoryClips("nowhere"))


@gin.configurable
class Metered(PixelEncoder):
    allowance = 0

    def patches(self, pictures):
        Metered.allowance -= 1
        if Metered.allowance < 0:
            raise KeyboardInterrupt
        return super().patches(pictures)


def test_the_cache_continues_mends_itself_and_is_keyed_by_the_encoding(offline, folder, tmp_path):
    source, metered = TrajectoryClips(folder([7] * 5)), "VideoWorldModel.encoder_type = @Metered"

    def clips_encoded(*bindings):
        Metered.allowance = 99
        offline(source, metered, *bindings)
        return 99 - Metered.allowance

    Metered.allowance = 3
    with pytest.raises(KeyboardInterrupt):
        offline(source, metered)
    assert (clips_encoded(), clips_encoded()) == (2, 0)
    damaged = next((tmp_path / "cache").glob("*/*.safetensors"))
    damaged.write_bytes(damaged.read_bytes()[:-5])
    with pytest.warns(AmagoWarning, match="is damaged"):
        assert clips_encoded() == 1
    assert clips_encoded("PixelEncoder.side = 4") == 5
    assert clips_encoded("VideoWorldModel.frame_skip = 2") == 5


def loader_of(frames=11, actions=10):
    def items():
        for episode in range(3):
            pictures = torch.tensor(counter_frames(episode, 0, frames)).permute(0, 3, 1, 2) / 255
            moves = torch.arange(actions)[:, None] / 10
            yield {"frames": pictures.repeat(8, 1, 1, 1, 1), "actions": moves.repeat(8, 1, 1)}

    return ClipStream(items)


def test_a_loader_of_ones_own_is_cut_per_row_restarted_and_validated_on(video):
    run = video("VideoWorldModel.num_hist = 3", dataset=loader_of(), val_dataset=loader_of())
    batches = [run.data.numbered_batch(BatchSize(1), 0, number) for number in range(5)]
    assert [read(batch)[0][0, 0].item() for batch in batches] == [0, 1, 2, 0, 1]
    steps = read(batches[0])[1]
    assert len(steps[:, 0].unique()) > 1
    torch.testing.assert_close(batches[0].actions[..., 0], steps[:, :-1] / 20)  # the Box is ±2
    run.learn()
    assert run.outcome["final_evaluation"]["Held-out Windows"] == 3 * 8 * 3
    one_each = video("VideoWorldModel.num_hist = 3", dataset=loader_of(actions=11))
    assert torch.equal(one_each.data.numbered_batch(BatchSize(1), 0, 0).actions, batches[0].actions)
    with pytest.raises(ConfigError, match="has 11 frames and 12 actions, but needs 10 or 11"):
        video(dataset=loader_of(actions=12))
    with pytest.raises(ConfigError, match="has 3 frames, but a window needs 4"):
        video("VideoWorldModel.num_hist = 3", dataset=loader_of(3, 2))


@pytest.mark.extras
def test_video_files_with_action_arrays(offline, tmp_path):
    from amago_like.engine import Video

    videos = tmp_path / "videos %d: a"
    for episode in range(3):
        Video(counter_frames(episode, 0, 9)).save(videos / f"take {episode}.mp4")
        np.save(videos / f"take {episode}.npy", np.arange(8) * 10.0)
    run = offline(VideoClips(videos))
    batch = run.data.sample_batch(BatchSize(8), 0)
    torch.testing.assert_close(batch.actions[..., 0], read(batch)[1][:, :-1] / 3.5 - 1)
    assert run.blueprint.action_space.high == 70
    np.save(videos / "take 1.npy", np.arange(9) % 8 * 10.0)  # one for each frame
    assert torch.equal(
        offline(VideoClips(videos)).data.sample_batch(BatchSize(8), 0).actions, batch.actions
    )
    for content, message in [
        (np.zeros(10), "take 1.mp4 has 9 frames and 10 actions, but needs 8 or 9"),
        (np.zeros((8, 2)), "take 1.mp4 has 2 numbers an action; .* has 1"),
        (np.array([{}]), "take 1.npy is not an array of numbers"),
    ]:
        np.save(videos / "take 1.npy", content)
        with pytest.raises(ConfigError, match=message):
            offline(VideoClips(videos))
    (videos / "take 1.npy").unlink()
    with pytest.raises(ConfigError, match="take 1.mp4 has no actions"):
        offline(VideoClips(videos))
    np.save(videos / "take 1.npy", np.zeros(8))
    (videos / "take 1.mp4").write_text("not a video")
    with pytest.raises(ConfigError, match="take 1.mp4 is not a video"):
        offline(VideoClips(videos))


@pytest.mark.extras
@pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:.*env_spec")
def test_minari_episodes(offline, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    export_to_minari(folder([6, 7, 8]), "slider/counter-v0", Slider())
    run = offline(MinariClips("slider/counter-v0"))
    batch = run.data.sample_batch(BatchSize(8), 0)
    torch.testing.assert_close(batch.actions[..., 0], read(batch)[1][:, :-1] / 100)
    assert run.blueprint.action_space == Slider.action_space


def test_demonstrations_keep_their_units_in_an_env_with_other_bounds(video, tmp_path):
    pictures, narrow = spaces.Box(0, 255, (16, 16, 3), np.uint8), spaces.Box(-1, 1, (1,))
    with DemonstrationWriter(tmp_path / "demos", spaces.Dict(image=pictures), narrow) as writer:
        for episode in range(3):
            frames = {"image": counter_frames(episode, 0, 6)}
            writer.add(frames, [[0.5]] * 5, [0] * 5, terminated=False)
    run = video(dataset=ClipDataset(TrajectoryClips(tmp_path / "demos"), cache_dir=tmp_path / "c"))
    assert run.data.sample_batch(BatchSize(2), 0).actions.unique().tolist() == [0.5 / 2]


def test_a_function_can_be_the_policy_that_is_recorded(video):
    source = RecordedClips(lambda: Slider(goals=False), 3, oracle_type=lambda _: np.float32([1]))
    video(dataset=ClipDataset(source))
    assert all((clip.actions == 0.5).all() for clip in source.clips())


def test_recorded_validation_clips_are_other_episodes(video):
    run = video(val_dataset=ClipDataset(RecordedClips(lambda: Slider(goals=False), episodes=3)))
    trained, unseen = ({clip.fingerprint for clip in one.source.clips()} for one in run.datasets)
    assert (len(trained), len(unseen)) == (10, 3) and not trained & unseen


def test_a_validation_dataset_may_be_one_episode(video):
    run = video(val_dataset=ClipDataset(RecordedClips(lambda: Slider(goals=False), episodes=1)))
    assert run.evaluator.validate()["Held-out Windows"] > 0


def test_action_bounds_give_the_units_and_clipping_is_never_silent(video, offline, folder):
    run = offline(TrajectoryClips(folder([5, 5])), action_bounds=(-2, [2]))
    assert run.blueprint.action_space == Slider.action_space
    with pytest.raises(ConfigError, match="outside Box.*ClipStream.clip_actions = True"):
        video(dataset=ClipStream(loader_of().loader, (0, 0.5)), make_train_env=None)
    clipped = ClipStream(loader_of().loader, (0, 0.5), clip_actions=True)
    video(dataset=clipped, make_train_env=None)
    assert clipped.numbered_batch(BatchSize(1), 0, 0).actions.max() == 1


def test_actions_beyond_those_of_the_first_batches_keep_their_size(video):
    first = next(loader_of().loader())
    data = ClipStream([first] * 8 + [first | {"actions": first["actions"] * 0 + 1.8}])
    video(dataset=data, make_train_env=None)  # the first batches range from 0 to 0.9
    actions = [data.numbered_batch(BatchSize(1), 0, number).actions for number in range(9)]
    torch.testing.assert_close(actions[8], torch.full_like(actions[8], 3))


def test_training_and_planning_must_look_at_the_same_picture(video, folder):
    with pytest.raises(ConfigError, match="clips show 'goal', but plans would start from 'image'"):
        video(dataset=ClipDataset(TrajectoryClips(folder([5, 5]), image_key="goal")))


def test_a_mistake_in_the_model_is_told_before_anything_is_recorded(video, tmp_path):
    with pytest.raises(ConfigError, match="must be a multiple of 4"):
        video("PixelEncoder.side = 7")
    assert not list(tmp_path.glob("*/buffer/*"))
