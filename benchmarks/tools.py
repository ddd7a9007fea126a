"""Times what is around training. Give it one core: OMP_NUM_THREADS=1.

python benchmarks/tools.py onnx       one step of the default model in onnxruntime
python benchmarks/tools.py report     `amago-like report` on a million rows
python benchmarks/tools.py frames     the disk that frames take, and a batch read from there
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import numpy as np

from amago_like import Experiment, load_config, train
from amago_like.loading.formats import inspect_file

BRIEF = {"epochs": 2, "verbose": False}


def median_ms(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def onnx(folder: Path) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for name, settings in (("no memory", {}), ("Transformer, 32 steps", {"max_seq_len": 32})):
        run = train("CartPole-v1", settings=BRIEF | settings, seed=0, run_dir=folder / name)
        graph = run.export(run.path / "out", format="onnx") / "policy.onnx"
        session = onnxruntime.InferenceSession(graph, options)
        feed = {one.name: np.ones(one.shape, np.float32) for one in session.get_inputs()}
        step = functools.partial(run.policy().act, feed["observation"])
        in_onnx = median_ms(functools.partial(session.run, None, feed), 2000)
        print(f"{name}: {in_onnx:.3f} ms, and {median_ms(step, 500):.3f} with load_policy")


def report(folder: Path) -> None:
    run = train("CartPole-v1", settings=BRIEF, seed=0, run_dir=folder / "run")
    rows = list(run.history)
    with open(run.path / "metrics.jsonl", "w") as file:
        for number in range(10**6):
            axes = {"seconds": number / 10, "total_frames": 50 * number, "gradient_steps": number}
            print(json.dumps(rows[number % len(rows)] | axes), file=file)
    command = [sys.executable, "-m", "amago_like", "report", run.path, "--out", folder / "out"]
    seconds = median_ms(lambda: subprocess.run(command, check=True), 1) / 1e3
    print(f"{(run.path / 'metrics.jsonl').stat().st_size / 1e6:.0f} MB in {seconds:.1f} seconds")


def minigrid_pixels() -> gym.Env:
    from minigrid.wrappers import ImgObsWrapper, RGBImgPartialObsWrapper

    return ImgObsWrapper(RGBImgPartialObsWrapper(gym.make("MiniGrid-DoorKey-8x8-v0")))


def atari(game: str) -> gym.Env:
    bare = gym.make(f"ale_py:ALE/{game}-v5", frameskip=1)
    return gym.wrappers.AtariPreprocessing(bare, grayscale_newaxis=True)


def frames(folder: Path) -> None:
    envs = {game: functools.partial(atari, game) for game in ("Breakout", "MsPacman", "Seaquest")}
    envs |= {"Breakout, raw": "ALE/Breakout-v5", "MiniGrid, pixels": minigrid_pixels}
    load_config("popgym", bindings=["DiskTrajDataset.cache_bytes = 0"])
    options = {"parallel_actors": 2, "train_timesteps_per_epoch": 500, "val_interval": None}
    for name, env in (envs | {"MiniGrid": "MiniGrid-DoorKey-8x8-v0"}).items():
        with Experiment(name, folder, make_train_env=env, seed=0, verbose=False, **options) as run:
            run.start()
            run.collect_new_training_data()
            run.train_envs.close_open_trajectories()
            run.flush_trajectories()
            files = list(Path(run.data.save_new_trajs_to).iterdir())
            stored = sum(path.stat().st_size for path in files)
            ratio = sum(inspect_file(path).nbytes for path in files) / stored
            load = functools.partial(run.data.sample_batch, run.size_of_batches, 0)
            update = median_ms(functools.partial(run.train_step, load(), False), 3)
            figures = f"{stored / 1000:.0f} | {ratio:.1f} | {median_ms(load, 9):.1f} | {update:.0f}"
            print(f"| {name} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    works = {"onnx": onnx, "report": report, "frames": frames}
    parser.add_argument("work", choices=list(works))
    with tempfile.TemporaryDirectory() as folder:
        works[parser.parse_args().work](Path(folder))


if __name__ == "__main__":
    main()
