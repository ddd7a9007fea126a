"""Depth cameras, added to the samples as LeRobot stores them."""

import io
import json
import shutil

import numpy as np
import pytest

from amago_like.errors import ConfigError
from amago_like.loading import LeRobotReader
from amago_like.methods.video import LeRobotClips
from tests.loading.lerobot_samples.write import LENGTHS
from tests.loading.test_lerobot import SAMPLES, clone

pytestmark = pytest.mark.extras
DEPTH = "observation.images.depth"


def metres(step):
    """A near half that recedes, beside a far one."""
    return np.float32([[0.4 + 0.05 * step] * 15 + [3] * 15] * 20)


def copy_with_depth(sample, tmp_path, **feature):
    folder = shutil.copytree(SAMPLES / sample, tmp_path / "data")
    info = json.loads((folder / "meta/info.json").read_text())
    info["features"].pop("observation.images.wrist", None)
    info["features"][DEPTH] = {"shape": [20, 30, 1], **feature}
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder


def with_depth_images(tmp_path, stored, info):
    import pyarrow as pa
    import pyarrow.parquet as pq
    from PIL import Image

    folder = copy_with_depth("v2-image", tmp_path, dtype="image", info=info)
    for path in folder.glob("data/*/*.parquet"):
        table, cells = pq.read_table(path), []
        for step in range(len(table)):
            Image.fromarray(stored(metres(step))).save(content := io.BytesIO(), "tiff")
            cells.append({"bytes": content.getvalue(), "path": ""})
        pq.write_table(table.append_column(DEPTH, pa.array(cells)), path)
    return folder


def millimetres(depth):
    return (1000 * depth).round().astype(np.uint16)


@pytest.mark.parametrize(
    ("stored", "info"),
    [
        (millimetres, {"is_depth_map": True, "depth_unit": "mm"}),
        (millimetres, {}),
        (np.float32, {"video.is_depth_map": True}),
        (lambda depth: 1000 * depth, {"is_depth_map": True, "depth_unit": "mm"}),
    ],
)
def test_depth_images_are_read_in_metres(tmp_path, stored, info):
    data = LeRobotReader(with_depth_images(tmp_path, stored, info), "depth")
    frames = data.frames(data.episodes[1], range(2, 4))
    np.testing.assert_allclose(frames[..., 0], [metres(2), metres(3)], atol=1e-4)
    small = data.frames(data.episodes[1], range(2, 3), (5, 7))
    assert small.shape == (1, 5, 7, 1) and np.unique(small).tolist() == pytest.approx([0.5, 3])


@pytest.mark.parametrize("use_log", [True, False])
def test_a_depth_video_is_read_in_metres(tmp_path, use_log):
    import av

    info = {"is_depth_map": True, "video.depth_max": 5.0, "video.use_log": use_log}
    folder = copy_with_depth("v2-video", tmp_path, dtype="video", info=info)
    (path := folder / f"videos/chunk-000/{DEPTH}/episode_000000.mp4").parent.mkdir()
    warp = (lambda depth: np.log(depth + 3.5)) if use_log else (lambda depth: depth)
    with av.open(str(path), "w", format="nut") as video:
        stream = video.add_stream("ffv1", rate=30)
        stream.width, stream.height, stream.pix_fmt = 30, 20, "gray12le"
        for step in range(LENGTHS[0]):
            share = (warp(metres(step)) - warp(0.01)) / (warp(5.0) - warp(0.01))
            frame = av.VideoFrame(30, 20, "gray12le")
            codes = np.zeros((20, frame.planes[0].line_size // 2), "<u2")
            codes[:, :30] = (4095 * share).round()
            frame.planes[0].update(codes.tobytes())
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    data = LeRobotReader(folder, "depth")
    frames = data.frames(data.episodes[0], range(2, 4))
    np.testing.assert_allclose(frames[..., 0], [metres(2), metres(3)], atol=2e-3)


def test_the_colour_camera_is_the_default_and_a_policy_can_be_cloned_from_depth(tmp_path):
    folder = with_depth_images(tmp_path, millimetres, {"is_depth_map": True})
    assert LeRobotReader(folder).cameras == ["observation.images.top"]
    more = {"LeRobotReader.source": str(folder), "LeRobotReader.camera": "depth"}
    more |= {"LeRobotDataset.side": 28, "train_batches_per_epoch": 1}
    policy = clone(tmp_path / "run", 1, more=more).policy()

    def act_at(depth):
        policy.reset()
        return policy.act({"image": np.full((28, 28, 1), depth), "proprio": [0, 0, 0.5]})

    assert act_at(1.0) in policy.action_space and (act_at(1.0) != act_at(3.0)).any()
    with pytest.raises(ConfigError, match="is a depth camera"):
        LeRobotClips(LeRobotReader(folder, "depth"))
