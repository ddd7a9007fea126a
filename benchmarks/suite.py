"""Trains each task of a suite with `amago-like train --env ID` alone, then prints a table.

    python benchmarks/suite.py general      16 tasks, each with a target and a time limit
    python benchmarks/suite.py wide         12 tasks of exploration, goals, late cues and patience
    python benchmarks/suite.py held-out     8 tasks of those kinds, never to be tuned on
    python benchmarks/suite.py peers        Stable-Baselines3's defaults, for as long as ours took
    python benchmarks/suite.py sbx          4 tasks, and then SBX's defaults for as long
    python benchmarks/suite.py speed        4 short tasks, in turn with the code in --release
    python benchmarks/suite.py popgym       39 POPGym tasks, for up to 3 minutes each
    python benchmarks/suite.py stability    2 tasks for 3 minutes, long past their solving
    python benchmarks/suite.py long         HalfCheetah for 700,000 frames
    python benchmarks/suite.py ablations    one part taken out, for 1.5 times as long

Each result is added to a file in --folder as it comes, and is not run again.
A run has one thread, unless --threads says more. Limits are scaled by how this machine compares
with the reference. The peers and the ablations go by the rows of `general` and `wide`, so run
those first. To get an earlier release: git archive COMMIT | tar -x -C DIR
"""

import argparse
import csv
import json
import math
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym

HERE = Path(__file__).resolve().parent
REFERENCE = {"float32 matmul GFLOP/s": 85, "bare CartPole frames/s": 200_000}
KEPT = ("score", "wall_seconds", "total_frames", "gradient_steps", "stopped_by", "peak_mb")
Row = dict[str, Any]


class Task(NamedTuple):
    env: str
    target: float
    seconds: float  # of the whole command, on one core of the reference machine
    peers: tuple[str, ...] = ()


DISCRETE, BOX, MEMORY = ("ppo",), ("ppo", "sac"), ("lstm",)
GENERAL = [
    Task("CartPole-v1", 475, 30, DISCRETE),
    Task("Acrobot-v1", -100, 60, DISCRETE),
    Task("MountainCarContinuous-v0", 90, 60, BOX),
    Task(max(name for name in gym.registry if name.startswith("Taxi-")), 5, 120, DISCRETE),
    Task("LunarLander-v3", 200, 240, DISCRETE),
    Task("Hopper-v5", 1000, 240, BOX),
    Task("HalfCheetah-v5", 2500, 240, BOX),
    Task("suite_envs:breakout", 8, 240, DISCRETE),
    Task("MiniGrid-DoorKey-6x6-v0", 0.9, 240, DISCRETE),
    Task("suite_envs:Inventory", 904, 240, BOX),
    Task("MiniGrid-MemoryS7-v0", 0.9, 180, MEMORY),
    Task("popgym-RepeatFirstHard-v0", 0.9, 120, MEMORY),
    Task("popgym-AutoencodeMedium-v0", 0.9, 180, MEMORY),
    Task("popgym-MineSweeperEasy-v0", 0.6, 240, MEMORY),
    Task("popgym-BattleshipEasy-v0", 0, 240, MEMORY),
    Task("popgym-ConcentrationEasy-v0", 0.25, 240, MEMORY),
]
WIDE = [
    Task("FrozenLake-v1", 0.65, 60),
    Task("wide_envs:cliff", -13.5, 60),
    Task("wide_envs:LateCue", 10.9, 60),
    Task("wide_envs:DeepSea", 0.9, 60),
    Task("wide_envs:FlipBits", -8, 60),
    Task("wide_envs:fetch_reach", -5, 120),
    Task("wide_envs:blind_lander", 150, 240),
    Task("MiniGrid-KeyCorridorS3R1-v0", 0.85, 240),
    Task("wide_envs:freeway", 30, 240),
    Task("wide_envs:space_invaders", 35, 240),
    Task("BipedalWalker-v3", 100, 300),
    Task("Swimmer-v5", 250, 300),
]
HELD_OUT = [
    Task("FrozenLake8x8-v1", 0.75, 120),
    Task("wide_envs:blind_acrobot", -110, 120),
    Task("wide_envs:point_maze", 0.9, 240),
    Task("wide_envs:asterix", 10, 240),
    Task("MiniGrid-MultiRoom-N4-S5-v0", 0.6, 240),
    Task("MiniGrid-RedBlueDoors-6x6-v0", 0.9, 240),
    Task("LunarLanderContinuous-v3", 200, 240),
    Task("Walker2d-v5", 1500, 300),
]
SPEED = [
    Task("popgym-RepeatPreviousMedium-v0", 0.95, 60),
    Task("popgym-CountRecallEasy-v0", 0.9, 120),
    Task("CartPole-v1", 475, 60),
    Task("Pendulum-v1", -200, 60),
]
SBX = [
    Task("Pendulum-v1", -200, 60, ("sbx-sac",)),
    Task("LunarLander-v3", 200, 240, ("sbx-ppo",)),
    Task("Hopper-v5", 1000, 240, ("sbx-ppo",)),
    Task("HalfCheetah-v5", 2500, 240, ("sbx-sac",)),
]
STABILITY = [Task("CartPole-v1", 450, 180), Task("popgym-PositionOnlyCartPoleEasy-v0", 0.9, 180)]
LONG, LONG_FRAMES = [Task("HalfCheetah-v5", 9000, math.inf)], 700_000
# Each binding takes one part out, on tasks that the part is there for.
ABLATIONS = {
    "Agent.explorer = False": ("DeepSea", "MountainCar"),
    "Agent.gamma = 0.99": ("Hopper", "Swimmer"),
    "Agent.cap_end_penalty = False": ("Bipedal", "blind_lander"),
    "HeldEpsilonGreedy.longest_hold = 1": ("MountainCar", "Swimmer"),
    "Agent.use_multigamma = False": ("Autoencode", "Concentration"),
    "Agent.cut_traces = False": ("Taxi", "cliff"),
    "Agent.action_memory = 0": ("Battleship", "Concentration"),
    "Agent.transition_width = 0": ("blind_lander", "Inventory"),
    "DiskTrajDataset.short_window = None": ("HalfCheetah", "Inventory"),
    "DiskTrajDataset.best_share = 0": ("MountainCar", "KeyCorridor"),
}
OURS, RELEASE, PEERS = "ours", "release", ("ppo", "sac", "lstm", "sbx-ppo", "sbx-sac")


def published() -> dict[str, dict[str, str]]:
    """Most are the POPGym paper's peaks at 15 million steps (Morad et al., 2023)."""
    with open(HERE / "popgym_published.csv", newline="") as file:
        rows = {row["env"]: row for row in csv.DictReader(file)}
    return {env: row for env, row in rows.items() if not ("Labyrinth" in env or "Velocity" in env)}


def output_of(*arguments: object, threads: int = 1, code: Path | None = None) -> str:
    """Run Python on the library in the folder `code`, or on this one, and return what it prints."""
    command = [sys.executable, *map(str, arguments)]
    paths = os.pathsep.join([str(code or HERE.parent), str(HERE), os.environ.get("PYTHONPATH", "")])
    variables = os.environ | {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": paths}
    return subprocess.run(
        command, cwd=code, env=variables, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def slowness(folder: Path) -> float:
    """This machine's time for the same work, over the reference's. It is measured once."""
    if not (path := folder / "yardsticks.json").exists():
        path.write_text(output_of("-m", "amago_like", "bench", "load", "--json"))
    here = json.loads(path.read_text())["yardsticks"]
    return math.sqrt(math.prod(rate / here[name] for name, rate in REFERENCE.items()))


def worst_of_second_half(rows: list[Row]) -> float:
    late = [row for row in rows if row["seconds"] >= rows[-1]["seconds"] / 2]
    return min(row["val/Score"] for row in late if "val/Score" in row)


def train(task: Task, method: str, seed: int, seconds: float, flags: argparse.Namespace) -> Row:
    start = time.monotonic()
    if method in PEERS:
        arguments = (method, task.env, task.target, seconds, seed)
        printed = output_of(HERE / "suite_peer.py", *arguments, threads=flags.threads)
        result = json.loads(printed.splitlines()[-1])
    else:
        place = flags.folder / re.sub(r"\W+", "-", f"{flags.suite} {task.env} {method} {seed}")
        shutil.rmtree(place, ignore_errors=True)  # what an interruption left cannot be timed
        stops = [f"--max-frames={LONG_FRAMES}" if task in LONG else f"--max-minutes={seconds / 60}"]
        if task not in STABILITY + LONG:
            stops.append(f"--target-score={task.target}")
        output_of(
            *("-m", "amago_like", "train", "--env", task.env, "--seed", seed, "--run-dir", place),
            *(*stops, *flags.train_flags),
            *(() if method in (OURS, RELEASE) else ("--bind", method)),
            threads=flags.threads,
            code=flags.release if method == RELEASE else None,
        )
        result = json.loads((place / "summary.json").read_text())
        logged = [json.loads(line) for line in (place / "metrics.jsonl").read_text().splitlines()]
        result["peak_mb"] = round(max(row.get("time/Peak Memory (MB)", 0) for row in logged))
        if task in STABILITY:
            result["score"] = worst_of_second_half(logged)
        shutil.rmtree(place / "buffer", ignore_errors=True)
        result["wall_seconds"] = round(time.monotonic() - start, 1)
    limit = None if task in LONG else round(seconds)
    facts = {"env": task.env, "method": method, "seed": seed, "limit": limit}
    return facts | {name: result[name] for name in KEPT if name in result}


def read_rows(path: Path) -> dict[tuple[str, str, int], Row]:
    rows = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return {(row["env"], row["method"], row["seed"]): row for row in rows}


def print_table(tasks: list[Task], rows: list[Row], seeds: list[int], on_popgym: bool) -> None:
    ours = {(row["env"], row["seed"]): row for row in rows if row["method"] == OURS}
    beside, known = "Random, and best published" if on_popgym else "Best peer", published()
    print(f"| Task | Target | {' | '.join(f'Seed {seed}' for seed in seeds)} | {beside} |")
    print("|---" * (3 + len(seeds)) + "|")
    for task in tasks:
        own = [ours.get((task.env, seed)) for seed in seeds]
        cells = [f"{r['score']:.4g} in {r['wall_seconds']:.0f} s" if r else "" for r in own]
        peers = [row for row in rows if row["env"] == task.env and row["method"] in PEERS]
        best = max(peers, key=lambda row: row["score"], default=None)
        other = "{score:.4g} in {wall_seconds:.0f} s ({method})".format(**best) if best else ""
        if on_popgym:
            other = "{random_play}, {best_published} {by}".format(**known[task.env])
        print(f"| {task.env} | {task.target:g} | {' | '.join(cells)} | {other} |")
    for seed in seeds:
        done = [(task, ours[task.env, seed]["score"]) for task in tasks if (task.env, seed) in ours]
        if done and on_popgym:
            print(f"Seed {seed}: mean {statistics.fmean(s for _, s in done):.3f} over {len(done)}")
        elif done:
            print(f"Seed {seed}: {sum(s >= t.target for t, s in done)} of {len(done)} targets")


def print_ablations(rows: dict[tuple[str, str, int], Row], seeds: list[int]) -> None:
    def cell(env: str, method: str) -> str:
        own = [rows[env, method, seed] for seed in seeds if (env, method, seed) in rows]
        return "; ".join(f"{row['score']:.4g} at {row['gradient_steps']:,}" for row in own)

    print("| Binding | Task | With it: score at updates | Without |\n|---|---|---|---|")
    for binding, names in ABLATIONS.items():
        for env in (task.env for task in GENERAL + WIDE for name in names if name in task.env):
            print(f"| `{binding}` | {env} | {cell(env, binding)} | {cell(env, OURS)} |")


def print_race(tasks: list[Task], rows: list[Row]) -> None:
    """Print each method's seconds to the target. A run that missed it counts as endless."""
    for task in tasks:
        times: dict[str, list[float]] = {}
        for row in (row for row in rows if row["env"] == task.env):
            reached = row.get("stopped_by") == "target_score" or row["score"] >= task.target
            times.setdefault(row["method"], []).append(row["wall_seconds"] if reached else math.inf)
        for method, seconds in times.items():
            print(f"{task.env}, {method}: median {statistics.median(seconds):.1f} of {seconds}")


def methods_for(task: Task, suite: str) -> list[str]:
    if suite == "ablations":
        return [one for one, names in ABLATIONS.items() if any(name in task.env for name in names)]
    others = {"peers": [*task.peers], "sbx": [OURS, *task.peers], "speed": [OURS, RELEASE]}
    return others.get(suite, [OURS])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    suites = {"wide": WIDE, "held-out": HELD_OUT, "stability": STABILITY, "long": LONG}
    suites |= {"speed": SPEED, "sbx": SBX}
    add("suite", choices=["general", "peers", "popgym", "ablations", *suites])
    add("--folder", type=Path, default=Path("runs/suite"))
    add("--seeds", type=int, nargs="+", default=[0, 1])
    add("--only", nargs="+", default=[""], metavar="TEXT", help="tasks whose ids hold this text")
    add("--jobs", type=int, default=1, help="runs at a time; give each a core")
    add("--threads", type=int, default=1, help="of each run; 2 lets it use a second core")
    add("--release", type=Path, metavar="DIR", help="the code that `speed` compares with")
    add("--scale", type=float, help="of the limits, in place of the one that is measured")
    flags, train_flags = parser.parse_known_args()  # the others, such as --bind, go to `train`
    flags.train_flags, on_popgym = train_flags, flags.suite == "popgym"
    if flags.suite == "speed" and flags.release is None:
        parser.error("`speed` needs --release DIR.")
    flags.folder, flags.release = flags.folder.resolve(), flags.release and flags.release.resolve()
    flags.folder.mkdir(parents=True, exist_ok=True)
    results = flags.folder / f"{'general' if flags.suite == 'peers' else flags.suite}.jsonl"
    popgym = [Task(env, 0.995, 180) for env in published()]
    tasks = (suites | {"popgym": popgym, "ablations": GENERAL + WIDE}).get(flags.suite, GENERAL)
    tasks = [task for task in tasks if any(text in task.env for text in flags.only)]
    fixed_time = flags.suite in ("popgym", "stability")
    scale = flags.scale or (1.0 if fixed_time else slowness(flags.folder))
    done = read_rows(results)
    for suite in ("general", "wide") if flags.suite == "ablations" else ():
        done |= read_rows(flags.folder / f"{suite}.jsonl")

    def run(task: Task, method: str, seed: int) -> None:
        seconds = scale * task.seconds
        if method not in (OURS, RELEASE):
            if (ours := done.get((task.env, OURS, seed))) is None:
                raise LookupError(f"Run `general` or `wide` for {task.env} with seed {seed} first.")
            seconds = max(30, ours["wall_seconds"] * (1 if method in PEERS else 1.5))
        done[task.env, method, seed] = train(task, method, seed, seconds, flags)
        row = json.dumps(done[task.env, method, seed])
        with open(results, "a") as file:
            file.write(row + "\n")
        print(row, file=sys.stderr)

    with ThreadPoolExecutor(flags.jobs) as pool:
        started = [
            pool.submit(run, task, method, seed)
            for seed in flags.seeds
            for task in tasks
            for method in methods_for(task, flags.suite)
            if (task.env, method, seed) not in done
        ]
        try:
            errors = [error for job in started if (error := job.exception())]
        finally:
            pool.shutdown(cancel_futures=True)
    if flags.suite == "ablations":
        print_ablations(done | read_rows(results), flags.seeds)
    elif flags.suite in ("speed", "sbx"):
        print_race(tasks, list(read_rows(results).values()))
    else:
        print_table(tasks, list(read_rows(results).values()), flags.seeds, on_popgym)
    if errors:
        sys.exit("\n".join(map(str, errors)))


if __name__ == "__main__":
    main()
