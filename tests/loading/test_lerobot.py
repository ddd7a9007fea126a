"""On datasets that the real `lerobot` wrote, whose values tell their episode and step."""

import hashlib
import json
import shutil
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from amago_like import train
from amago_like.errors import ConfigError, FormatError, RunError
from amago_like.loading import LeRobotDataset, LeRobotReader
from amago_like.loading.lerobot import order
from amago_like.methods.video import ClipDataset, LeRobotClips, LeRobotStream
from tests.loading.lerobot_samples.write import LENGTHS, frame
from tests.methods.presets import VIDEO
from tests.support import TINY, same_weights

pytestmark = [pytest.mark.extras, pytest.mark.filterwarnings("ignore:.*(left out|too short)")]
SAMPLES = Path(__file__).parent / "lerobot_samples"
every_sample = pytest.mark.parametrize("name", ["v2-video", "v2-image", "v3-video", "v3-image"])
COMMIT = "c" * 40


def reader(name="v3-video", **options):
    return LeRobotReader(SAMPLES / name, "top", **options)


def told_by(pictures):
    """The episode and the step that each of (..., height, width, 3) shows."""
    halves = np.asarray(pictures, float)[..., [0, -1], :].mean((-3, -1))
    return ((halves - 20) / [40, 15]).round()


@every_sample
def test_any_stretch_of_any_episode_is_the_one_that_was_written(name):
    data = reader(name)
    assert [one.frames for one in data.episodes] == list(LENGTHS)
    assert data.action_space() == gym.spaces.Box(np.float32([0, 100]), np.float32([5, 126]))
    for number, episode in reversed(list(enumerate(data.episodes))):
        rows, steps = data.rows(episode), range(episode.frames)
        assert rows["action"].tolist() == [[number, 100 + 2 * step] for step in steps]
        assert rows["observation.state"].tolist() == [[number, step, 0.5] for step in steps]
        for some in (steps[start::skip] for start in steps for skip in (1, 4)):
            written = np.stack([frame(number, step) for step in some]).astype(int)
            assert np.abs(data.frames(episode, some) - written).mean((1, 2, 3)).max() < 3
    assert data.frames(episode, range(2), (8, 10)).shape == (2, 8, 10, 3)


@pytest.mark.parametrize("name", ["v2-video", "v3-video"])
def test_a_camera_is_chosen_by_name_and_never_guessed(name):
    data = LeRobotReader(SAMPLES / name, "observation.images.wrist", max_episodes=4)
    assert told_by(255 - data.frames(data.episodes[-1], range(5, 6))).tolist() == [[3, 5]]
    with pytest.raises(ConfigError, match="camera.*images.top.*images.wrist"):
        LeRobotReader(SAMPLES / name, "side")
    with pytest.raises(ConfigError, match="one camera.*images.top.*images.wrist"):
        LeRobotClips(LeRobotReader(SAMPLES / name))


@pytest.mark.parametrize("name", ["v2-video", "v3-video"])
@pytest.mark.parametrize(
    ("cameras", "keys"),
    [(None, {"top", "wrist"}), (["wrist", "top"], {"top", "wrist"}), ([], set())],
)
def test_cloning_sees_any_number_of_cameras(experiment, name, cameras, keys):
    dataset = LeRobotDataset(LeRobotReader(SAMPLES / name, cameras), side=16)
    run = experiment(dataset=dataset, make_train_env=None, train_timesteps_per_epoch=0)
    first = {
        key: rows[:, 0] for key, rows in dataset.sample_batch(run.size_of_batches, 0).obs.items()
    }
    assert first.keys() == keys | {"proprio"}
    for key in keys:
        pictures = 255 - first[key] if key == "wrist" else first[key]
        assert told_by(pictures).tolist() == first["proprio"][:, :2].tolist()


def test_openpis_names_and_statistics_for_the_whole_dataset(tmp_path):
    from pyarrow import parquet

    root = shutil.copytree(SAMPLES / "v2-video", tmp_path / "data")
    names = {"action": "actions", "observation.state": "state"}
    for path in root.glob("data/*/*.parquet"):
        parquet.write_table(parquet.read_table(path).rename_columns(names), path)
    features = json.loads((root / "meta/info.json").read_text())["features"]
    renamed = {names.get(name, name): one for name, one in features.items()}
    edit_info(features=renamed)(root / "meta/info.json")
    (root / "meta/episodes_stats.jsonl").unlink()
    (root / "meta/stats.json").write_text('{"actions": {"min": [0, 1], "max": [5, 200]}}')
    observed, actions = LeRobotDataset(LeRobotReader(root, "top")).env_spaces()
    assert observed["proprio"].shape == (3,) and actions.high.tolist() == [5, 200]


def edit_info(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:300])


FIRST_VIDEO = "videos/chunk-000/observation.images.top/episode_000000.mp4"


@pytest.mark.parametrize(
    ("file", "damage", "said"),
    [
        ("meta/info.json", Path.unlink, "no LeRobot dataset"),
        ("meta/info.json", cut_short, "info.json of .* cannot be read"),
        ("meta/info.json", edit_info(codebase_version="v1.6"), "format v1.6"),
        ("meta/info.json", edit_info(data_path="../x.parquet"), "outside itself"),
        ("meta/info.json", edit_info(total_episodes="n/a"), "info.json of .* cannot be read"),
        ("meta/info.json", edit_info(total_episodes=np.inf), "info.json of .* cannot be read"),
        ("meta/info.json", edit_info(fps=60), "lacks frame 1 of episode 0"),
        ("data/chunk-000/episode_000000.parquet", cut_short, "000.parquet of .* cannot be read"),
        (FIRST_VIDEO, Path.unlink, "lacks its file videos"),
        (FIRST_VIDEO, lambda path: path.write_text("version https://git-lfs"), "cannot be read"),
    ],
)
def test_damage_is_named(tmp_path, file, damage, said):
    damage(shutil.copytree(SAMPLES / "v2-video", tmp_path / "data") / file)
    with pytest.raises(ConfigError, match=said):
        data = LeRobotReader(tmp_path / "data", "top")
        data.rows(data.episodes[0]), data.frames(data.episodes[0], range(9))


def test_a_pass_keeps_to_a_few_files_at_a_time_and_gives_each_episode_its_share(monkeypatch):
    monkeypatch.setattr(order, "_OPEN_BLOCKS", 1)
    episodes = order.EpisodeOrder(reader(), span=3, fewest_frames=4, hold_out=1)
    assert [one.number for one in episodes.held_out] == [3]
    passes = [[episodes.at(0, 14 * n + turn) for turn in range(14)] for n in range(3)]
    for one in passes:
        assert Counter(episode.number for episode in one) == {0: 3, 1: 5, 4: 2, 5: 4}
        videos = [episode.video for episode in one]
        changes = sum(a != b for a, b in zip(videos, videos[1:], strict=False))
        assert changes == len(set(videos)) - 1 > 0
    assert passes[0] != passes[1] != passes[2]


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        repo, _, rest = self.path.removeprefix("/datasets/samples/").partition("/resolve/")
        revision, _, name = rest.partition("/")
        known = self.server.revisions
        commit = revision if revision in known.values() else known.get(revision)
        path = SAMPLES / repo / name
        status = self.server.status if commit and path.is_file() else 404
        content = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Repo-Commit", commit or "")
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", len(content))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound" if commit else "RevisionNotFound")
        self.end_headers()
        return content

    def do_GET(self):
        self.server.fetched.append(self.path.partition(f"{COMMIT}/")[2])
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The real client, against a server of our own on loopback."""
    from huggingface_hub import constants, file_download

    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path / "lerobot"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "client"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.revisions = {"main": COMMIT}
        server.fetched, server.status, address = [], 200, f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        for module in (constants, file_download):  # older releases have a copy in the second
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def go_offline(hub):
    hub.shutdown()
    hub.server_close()


def last_step_of(data):
    episode = data.episodes[1]
    step = episode.frames - 1
    assert told_by(data.frames(episode, range(step, step + 1))).tolist() == [[1, step]]
    return data.rows(episode)["action"][-1].tolist()


def test_the_default_revision_is_the_tag_of_the_format_online_and_offline(hub, tmp_path):
    def commit(revision=None):
        data = LeRobotReader("samples/v2-video", "top", revision=revision, cache_dir=tmp_path)
        return data.files.version("")[0]

    assert commit() == "c"
    hub.revisions["v2.1"] = "a" * 40
    assert commit() == "a"
    hub.revisions["v3.0"] = "b" * 40
    assert (commit(), commit("main")) == ("b", "c")
    go_offline(hub)
    assert (commit(), commit("main"), commit("a" * 40)) == ("b", "c", "a")
    with pytest.raises(ConfigError, match="is not cached"):
        commit("other")


def test_what_was_fetched_is_read_offline(hub, tmp_path, monkeypatch):
    def read():
        return LeRobotReader("samples/v2-video", "top", cache_dir=tmp_path / "ours")

    online = last_step_of(read())
    go_offline(hub)
    assert last_step_of(read()) == online
    shutil.rmtree(tmp_path / "ours" / "refs")  # as the first releases left their caches
    assert last_step_of(read()) == online
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert last_step_of(read()) == online
    with pytest.raises(RunError, match="Cannot fetch data/.*000003.parquet"):
        read().rows(read().episodes[3])


@pytest.mark.parametrize("place", ["recorded", "lerobot/samples/v2-video", "lerobot/hub", "client"])
def test_a_copy_that_lerobot_has_is_read_offline(hub, tmp_path, place):
    from huggingface_hub import hf_hub_download

    sample = SAMPLES / "v2-video"
    if place == "recorded":
        shutil.copytree(sample, tmp_path / "lerobot/samples/v2-video")
    else:
        where = {"local_dir" if "samples" in place else "cache_dir": tmp_path / place}
        for path in [*sample.glob("meta/*"), *sample.rglob("episode_000001.*")]:
            name = path.relative_to(sample).as_posix()
            hf_hub_download("samples/v2-video", name, repo_type="dataset", **where)
    go_offline(hub)
    data = LeRobotReader("samples/v2-video", "top", cache_dir=tmp_path / "ours")
    assert last_step_of(data) == last_step_of(reader("v2-video"))


@pytest.mark.parametrize("name", ["v3-video", "v3-image"])
@pytest.mark.parametrize("listed", ["one early", "all first", "all last"])
def test_an_episode_is_found_though_it_is_listed_under_another_table(tmp_path, name, listed):
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder = shutil.copytree(SAMPLES / name, tmp_path / "data")
    path = folder / "meta/episodes/chunk-000/file-000.parquet"
    rows = pq.read_table(path).to_pylist()
    places = [{key: row[key] for key in ("data/chunk_index", "data/file_index")} for row in rows]
    stale = {
        "one early": places[:1] + places[:-1],
        "all first": places[:1] * 6,
        "all last": places[-1:] * 6,
    }[listed]
    rows = [row | place for row, place in zip(rows, stale, strict=True)]
    pq.write_table(pa.Table.from_pylist(rows), path)
    data = LeRobotReader(folder, "top")
    for number, episode in enumerate(data.episodes):
        assert data.rows(episode)["action"][:, 0].tolist() == [number] * LENGTHS[number]
        assert told_by(data.frames(episode, range(1, 2))).tolist() == [[number, 1]]
    with pytest.raises(FormatError, match="Episode 9 .* has 0 rows"):
        data.rows(episode._replace(number=9))


def test_eviction_spares_other_files_in_the_cache_folder(hub, tmp_path):
    other = tmp_path / "models--owner--name" / "snapshots" / "model.safetensors"
    other.parent.mkdir(parents=True)
    other.write_bytes(b"weights")
    data = LeRobotReader("samples/v2-video", "top", cache_dir=tmp_path, cache_bytes=1)
    for episode in data.episodes[:2]:
        data.frames(episode, range(1))
    assert other.exists() and len(list(tmp_path.rglob("*.mp4"))) == 1


def test_only_what_is_read_is_fetched_and_the_cache_stays_within_its_limit(hub, tmp_path):
    def cached():
        return sum(path.stat().st_size for path in tmp_path.glob("*/[!.]*/**/*") if path.is_file())

    data = LeRobotReader("samples/v2-video", "top", cache_dir=tmp_path, cache_bytes=6000)
    assert sorted(hub.fetched) == ["meta/episodes.jsonl", "meta/info.json"]
    for episode in [*data.episodes, data.episodes[-1], data.episodes[0]]:
        assert told_by(data.frames(episode, range(1, 2))).tolist() == [[episode.number, 1]]
        assert 0 < cached() <= 6000
    counts = Counter(hub.fetched)
    assert counts[FIRST_VIDEO] == 2 and counts[data.episodes[-1].video] == 1
    assert not any("wrist" in name or "parquet" in name for name in counts)

    with pytest.raises(FormatError, match="lacks its file gone/x.mp4"):
        data.frames(episode._replace(videos={data.cameras[0]: ("gone/x.mp4", 0)}), range(1))
    hub.status = 403
    with pytest.raises(RunError, match="Cannot fetch data/"):
        data.rows(episode)
    with pytest.raises(ConfigError, match="'samples/nope' is no folder here"):
        LeRobotReader("samples/nope", cache_dir=tmp_path)


@pytest.mark.parametrize("streamed", [False, True], ids=["cached", "streamed"])
def test_a_world_models_window_pairs_each_frame_with_its_state_and_next_actions(
    experiment, hub, tmp_path, streamed
):
    data = LeRobotReader("samples/v3-video", "top", cache_dir=tmp_path / "hub")
    dataset = LeRobotStream(data) if streamed else ClipDataset(LeRobotClips(data))
    settings = ["frame_skip = 2", "proprio_weight = 1", "decoder = True"]
    bindings = (f"VideoWorldModel.{line}" for line in settings)
    run = experiment(*VIDEO, *bindings, dataset=dataset, make_train_env=None)
    batches = [dataset.numbered_batch(run.size_of_batches, 0, number) for number in range(4)]
    held_out = list(dataset.held_out_batches(run.size_of_batches, 1))
    for batch in [*batches, *held_out, dataset.batch_to_show(run.size_of_batches, 0)]:
        state = batch.obs["proprio"][..., :2]
        assert state.tolist() == told_by(batch.obs["pictures"]).tolist()
        assert (state[..., 1].diff() == 2).all()
        steps_acted_at = (batch.actions[..., 1::2] + 1) * 13 / 2
        torch.testing.assert_close(steps_acted_at, state[:, :-1, 1:] + torch.arange(2))
    seen, unseen = (
        {int(number) for one in part for number in one.obs["proprio"][:, 0, 0]}
        for part in (batches, held_out)
    )
    assert (len(seen), len(unseen), seen | unseen) == (4, 1, {0, 1, 3, 4, 5})
    assert any("val/Proprio Loss" in row for row in run.learn())


class Arm(gym.Env):
    """Pays for the action that the data has at each step."""

    observation_space = gym.spaces.Dict(
        pixels=gym.spaces.Box(0, 255, (16, 24, 3), np.uint8), joints=gym.spaces.Box(0, 20, (3,))
    )
    action_space = gym.spaces.Box(np.float32([-10, 90]), np.float32([10, 130]))

    def observe(self):
        joints = np.float32([1, self.steps, 0.5])
        return {"pixels": frame(1, self.steps)[::4, ::4], "joints": joints}

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        error, self.steps = np.abs(action - [1, 100 + 2 * self.steps]).sum(), self.steps + 1
        return self.observe(), -float(error) / 10, False, self.steps == 10, {}


def test_a_window_for_cloning_is_aligned_and_in_the_envs_units(experiment):
    dataset = LeRobotDataset(reader("v2-image"), "pixels", "joints")
    run = experiment(dataset=dataset, make_train_env=Arm, train_timesteps_per_epoch=0)
    batch = dataset.sample_batch(run.size_of_batches, 0)
    for row, length in enumerate(batch.lengths):
        state = batch.obs["joints"][row, : length + 1, :2]
        assert state.tolist() == told_by(batch.obs["pixels"][row, : length + 1]).tolist()
        assert batch.time_idxs[row, : length + 1, 0].tolist() == state[:, 1].tolist()
        paid, last = state[:-1, 1] / 10, LENGTHS[int(state[0, 0])] - 1
        paid[-1] += last / 10 if state[-1, 1] == last else 0
        torch.testing.assert_close(batch.rews[row, :length, 0], paid)
        in_env_units = batch.actions[row, :length] * torch.tensor([10, 20]) + torch.tensor([0, 110])
        torch.testing.assert_close(in_env_units[:, 1], 100 + 2 * state[:-1, 1])
    whole = dataset.sample_random_trajectory()
    assert whole.rews.sum() == pytest.approx(whole.obs["joints"][:, 1].sum() / 10)
    with pytest.raises(ConfigError, match="env observes 'joints'.*proprio_key"):
        experiment(dataset=LeRobotDataset(reader(), "pixels"), make_train_env=Arm)


def test_actions_that_the_env_cannot_take_are_reported(experiment):
    def sample(space, name, **settings):
        env = type("Narrow", (Arm,), {"action_space": space})
        dataset = LeRobotDataset(reader("v2-image"), "pixels", "joints", **settings)
        options = {"make_train_env": env, "train_timesteps_per_epoch": 0, "run_name": name}
        return dataset.sample_batch(experiment(dataset=dataset, **options).size_of_batches, 0)

    with pytest.raises(ConfigError, match="Episode .* is outside .*clip_actions = True"):
        sample(gym.spaces.Box(-1, 1, (2,)), "box")
    assert (
        sample(gym.spaces.Box(-1, 1, (2,)), "clipped", clip_actions=True).actions[:, 0].max() == 1
    )
    with pytest.raises(ConfigError, match="Episode .* is outside MultiDiscrete"):
        sample(gym.spaces.MultiDiscrete([9, 9]), "discrete")


def test_the_state_can_be_left_out():
    assert list(LeRobotDataset(reader(), proprio_key=None).env_spaces()[0]) == ["image"]


def clone(folder, epochs, env=None, more=(), **options):
    settings = {"LeRobotReader.source": str(SAMPLES / "v3-video"), "LeRobotReader.camera": "top"}
    settings |= {"budget": None, "epochs": epochs, "max_seq_len": 2, "batch_size": 8}
    settings |= {"train_batches_per_epoch": 8, "Evaluator.held_out_batches": 1, **dict(more)}
    return train(
        env, config="lerobot_cloning", settings=settings, seed=0, run_dir=folder, **options
    )


def test_cloning_learns_the_logged_actions(tmp_path):
    more = {"LeRobotDataset.image_key": "pixels", "LeRobotDataset.proprio_key": "joints"}
    more |= {"Evaluator.final_episodes": 1, "parallel_actors": 1, "val_interval": None}
    assert clone(tmp_path / "untrained", 0, Arm, more).score < -5
    assert clone(tmp_path / "trained", 25, Arm, more).score > -2.5


def test_cloning_needs_no_env_and_resumes_exactly(tmp_path):
    small = {"LeRobotDataset.side": 16}
    whole = clone(tmp_path / "a", 2, more=small)
    clone(tmp_path / "b", 1, more=small)
    resumed = train(run_dir=tmp_path / "b", resume=True, settings={"epochs": 2})
    assert same_weights(*(one.policy().agent.state_dict() for one in (whole, resumed)))
    action = whole.policy().act({"image": frame(0, 0)[:16, :16], "proprio": [0, 0, 0.5]})
    assert action in reader().action_space()


def test_cloning_fetches_from_the_hub_and_leaves_its_progress_bars_as_they_were(hub, tmp_path):
    from huggingface_hub.utils import are_progress_bars_disabled

    before = are_progress_bars_disabled()
    more = {"LeRobotReader.source": "samples/v3-video", "LeRobotDataset.side": 16}
    more["LeRobotReader.cache_dir"] = str(tmp_path / "cache")
    assert clone(tmp_path / "run", 1, more=more).summary["gradient_steps"] == 8
    assert any(name.endswith(".mp4") for name in hub.fetched)
    assert are_progress_bars_disabled() == before


def test_data_says_how_a_lerobot_folder_is_read(tmp_path):
    with pytest.raises(ConfigError, match="--config lerobot_cloning"):
        train(data=SAMPLES / "v3-video", config=TINY, run_dir=tmp_path / "run")
