"""Writes the samples with the real `lerobot`, which needs an environment of its own.

    pip install lerobot==0.3.3 'numpy<2.3' && python write.py v2
    pip install lerobot==0.4.4 && python write.py v3

Every value tells its episode and step, so that a test can see what was read.
"""

import shutil
import sys
from pathlib import Path

import numpy as np

LENGTHS = (9, 14, 2, 11, 7, 12)
HEIGHT, WIDTH = 64, 96


def frame(episode, step, camera="top"):
    """The left half's brightness is the episode, and the right half's the step."""
    picture = np.full((HEIGHT, WIDTH, 3), 20 + 40 * episode, np.uint8)
    picture[:, WIDTH // 2 :] = 20 + 15 * step
    return picture if camera == "top" else 255 - picture


def write(folder, version, kind, cameras):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    picture = {"dtype": kind, "shape": (HEIGHT, WIDTH, 3), "names": ["height", "width", "channels"]}
    widths = {"action": 2, "observation.state": 3, "next.reward": 1}
    features = {f"observation.images.{camera}": picture for camera in cameras}
    features |= {k: {"dtype": "float32", "shape": (n,), "names": None} for k, n in widths.items()}
    data = LeRobotDataset.create("samples/counting", 30, features, root=folder)
    if version == "v3":  # so that episodes share files, and there are several
        sizes = {"data_files_size_in_mb": 0.002, "video_files_size_in_mb": 0.0035}
        data.meta.update_chunk_settings(chunks_size=2, **sizes)
    for episode, length in enumerate(LENGTHS):
        for step in range(length):
            row = {f"observation.images.{one}": frame(episode, step, one) for one in cameras}
            row["action"] = np.float32([episode, 100 + 2 * step])
            row["observation.state"] = np.float32([episode, step, 0.5])
            row["next.reward"] = np.float32([step / 10])
            if version == "v3":
                data.add_frame(row | {"task": "count"})
            else:
                data.add_frame(row, task="count")
        data.save_episode()
    if version == "v3":
        data.finalize()
    shutil.rmtree(folder / "images", ignore_errors=True)


if __name__ == "__main__":
    version, here = sys.argv[1], Path(__file__).parent
    write(here / f"{version}-video", version, "video", ["top", "wrist"])
    write(here / f"{version}-image", version, "image", ["top"])
