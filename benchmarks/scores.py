"""Trains a suite of runs, then prints its table and saves its raw figures and curves.

    python benchmarks/scores.py targets      seconds to a score, seeds 0 to 2
    python benchmarks/scores.py ablations    the recipe with one part taken out
    python benchmarks/scores.py controls     no memory, two ranks, and two actors
    python benchmarks/scores.py signature    AMAGO's demonstrations, each beside a control
    python benchmarks/scores.py harder       three of those at a larger size
    python benchmarks/scores.py dreamer      Dreamer's tasks, seeds 0 to 2
    python benchmarks/scores.py crafter      Dreamer and PPO on the same number of frames
    python benchmarks/scores.py dagger       the maze, seeds 0 to 2
    python benchmarks/scores.py video        the world model in two rooms, and on PushT
    python benchmarks/scores.py pusht        what it takes to plan on PushT

Runs that have already finished in --folder are not repeated.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
VALIDATION = "val/Score"
TWO_RANKS = ("-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1")
POPGYM_TARGETS = {
    "RepeatPreviousMedium": 0.95,
    "AutoencodeEasy": 0.9,
    "PositionOnlyCartPoleEasy": 0.95,
    "CountRecallEasy": 0.9,
}
# Every group of POPGym but navigation (the labyrinths).
ABLATIONS = {
    "AdamW at 2e-3, not Muon": [
        "Experiment.optimizer_type = 'adamw'",
        "Experiment.learning_rate = 2e-3",
    ],
    "no rotary positions": ["TformerTrajEncoder.pos_emb = 'fixed'"],
    "no sinusoidal positions": ["TformerTrajEncoder.pos_emb = 'rope'"],
    "rewards times 10, not scaled from data": ["Agent.reward_multiplier = 10"],
    "slow targets: tau 0.003": ["Agent.tau = 0.003"],
    "no dueling critic": ["NCritics.dueling = False"],
    "no entropy bonus": ["Agent.entropy_coeff = 0"],
    "AMAGO's heads: 4 critics, width 256": [
        *("Agent.num_critics = 4", "NCritics.d_hidden = 256", "NCritics.n_layers = 2"),
        *("Actor.d_hidden = 256", "Actor.n_layers = 2"),
    ],
}
NO_MEMORY = "Experiment.traj_encoder_type = @FFTrajEncoder"
SIGNATURE_CONTROLS = {
    "meta_frozen_lake": [NO_MEMORY],
    "tmaze": [NO_MEMORY],
    "key_to_door": [NO_MEMORY],
    "mazerunner": ["InstructionRelabeler.strategy = 'none'"],
    "multitask": ["Experiment.agent_type = @Agent"],
    "minigrid_memory": [NO_MEMORY],
    "offline_minari": ["Agent.fake_filter = True", "Agent.online_coeff = 0"],
}


@dataclass(frozen=True)
class Run:
    row: str
    column: str
    flags: tuple[str, ...]
    launcher: tuple[str, ...] = ()

    def place_in(self, folder: Path) -> Path:
        return folder / "".join(c if c.isalnum() else "-" for c in f"{self.row} {self.column}")


def _popgym(task: str) -> tuple[str, ...]:
    return "--config=popgym", f"--env=popgym-{task}-v0"


def targets() -> list[Run]:
    goals = {task: (*_popgym(task), f"--target-score={s}") for task, s in POPGYM_TARGETS.items()}
    goals["RepeatPreviousEasy"] = ("--config=popgym_repeat_previous", "--target-score=0.95")
    goals["CartPole-v1"] = ("--config=popgym", "--env=CartPole-v1", "--target-score=475")
    goals["Pendulum-v1"] = ("--config=popgym", "--env=Pendulum-v1", "--target-score=-200")
    return [
        Run(task, f"seed {seed}", (*flags, f"--seed={seed}", "--max-minutes=3"))
        for task, flags in goals.items()
        for seed in range(3)
    ]


def ablations() -> list[Run]:
    limits = ("--seed=0", "--bind=Experiment.budget = '25 seconds'")
    return [
        Run(name, task, (*_popgym(task), f"--target-score={score}", *limits, *binds))
        for name, settings in {"the recipe": [], **ABLATIONS}.items()
        for binds in [[f"--bind={setting}" for setting in settings]]
        for task, score in list(POPGYM_TARGETS.items())[:3]
    ]


def controls() -> list[Run]:
    flags = ("--config=popgym_repeat_previous", "--target-score=0.95", "--seed=0")
    no_memory = (f"--bind={NO_MEMORY}", "--max-minutes=0.5")
    return [
        Run("feed-forward encoder", "seed 0", (*flags, *no_memory)),
        Run("two ranks", "seed 0", (*flags, "--max-minutes=3"), TWO_RANKS),
        Run("one learner, two actors", "seed 0", (*flags, "--max-minutes=3", "--actors=2")),
    ]


def signature() -> list[Run]:
    return [
        Run(
            config, column, (f"--config={config}", f"--seed={seed}", *(f"--bind={s}" for s in more))
        )
        for config, control in SIGNATURE_CONTROLS.items()
        for column, seed, more in [("seed 0", 0, []), ("seed 1", 1, []), ("control", 0, control)]
    ]


def harder() -> list[Run]:
    configs = ("tmaze_1000", "key_to_door_8x8", "minigrid_memory_s11")
    return [Run(config, "seed 0", (f"--config={config}", "--seed=0")) for config in configs]


def dreamer() -> list[Run]:
    pixels = ("--config=dreamer_pixels", "--target-score=30", "--max-minutes=20")
    tasks = {
        "dreamer_cartpole": ("--config=dreamer_cartpole", "--target-score=475", "--max-minutes=20"),
        "dreamer_dmc": ("--config=dreamer_dmc", "--target-score=900", "--max-minutes=28"),
        "dreamer_pixels": pixels,
        "dreamer_pixels, no decoder": (*pixels, "--bind=WorldModel.decoder = False"),
    }
    return [
        Run(task, f"seed {seed}", (*flags, f"--seed={seed}"))
        for task, flags in tasks.items()
        for seed in range(3)
    ]


def crafter() -> list[Run]:
    same = (
        *("Experiment.make_train_env = @Crafter", "Evaluator.derive_metrics = @crafter_score"),
        *("Experiment.budget = '200000 frames'", "Experiment.val_interval = '50000 frames'"),
        *("Experiment.sample_actions_val = True", "Evaluator.val_episodes = 16"),
        *("PPOAgent.gamma = 0.97", "Experiment.parallel_actors = 32"),
    )
    return [
        Run("dreamer_crafter", "seed 0", ("--config=dreamer_crafter", "--seed=0")),
        Run("ppo", "seed 0", ("--config=ppo", "--seed=0", *(f"--bind={s}" for s in same))),
    ]


def dagger() -> list[Run]:
    return [
        Run("dagger_maze", f"seed {n}", ("--config=dagger_maze", f"--seed={n}")) for n in range(3)
    ]


def video() -> list[Run]:
    wall = ("--config=video_wall", "--seed=0")
    return [
        Run("video_wall", "seed 0", wall),
        Run("video_wall, untrained", "seed 0", (*wall, "--bind=Experiment.epochs = 0")),
        Run("video_pusht", "seed 0", ("--config=video_pusht", "--seed=0")),
    ]


def pusht() -> list[Run]:
    small = ["RecordedClips.episodes = 1200", "Experiment.budget = '2000 updates'"]
    changes = {
        "keypoints, smaller search": (
            "video_pusht_keypoints",
            ["CEM.samples = 300", "CEM.elites = 20", "CEM.iterations = 6"],
        ),
        "keypoints, small": ("video_pusht_keypoints", small),
        "DINOv2 and proprioception": (
            "video_pusht",
            ["PushT.proprio = True", "VideoWorldModel.proprio_weight = 0.2"],
        ),
        "keypoints in DINOv2, small": (
            "video_pusht_keypoints",
            [*small, "VideoWorldModel.encoder_type = @DinoEncoder"],
        ),
    }
    runs = [
        Run(name, "seed 0", (f"--config={config}", "--seed=0", *(f"--bind={s}" for s in settings)))
        for name, (config, settings) in changes.items()
    ]
    return [*runs, Run("keypoints", "seed 1", ("--config=video_pusht_keypoints", "--seed=1"))]


def train(run: Run, folder: Path) -> dict[str, Any]:
    place = run.place_in(folder)
    if not (place / "summary.json").exists():
        shutil.rmtree(place, ignore_errors=True)
        command = [sys.executable, *run.launcher, str(HERE.parent / "examples" / "train.py")]
        command += [*run.flags, f"--run-dir={place}", "--bind=Experiment.verbose = False"]
        subprocess.run(command, check=True)
    summary = json.loads((place / "summary.json").read_text())
    rows = list(map(json.loads, (place / "metrics.jsonl").read_text().splitlines()))
    curve = [[round(r["seconds"], 1), round(r[VALIDATION], 3)] for r in rows if VALIDATION in r]
    suites = {k: v for row in rows for k, v in row.items() if k.startswith("suite/")}
    kept = ("score", "seconds", "total_frames", "gradient_steps", "stopped_by", "world_size")
    result = {"row": run.row, "column": run.column, **{key: summary[key] for key in kept}}
    print(result, flush=True)
    return result | {
        "flags": run.flags,
        "final_evaluation": summary["final_evaluation"] | suites,
        "seconds_and_validation_return": curve,
    }


def table(results: list[dict[str, Any]]) -> str:
    cells: dict[str, dict[str, str]] = {}
    for result in results:
        cell = f"{result['score']:.3g} after {result['seconds']:.1f} s"
        cells.setdefault(result["row"], {})[result["column"]] = cell
    columns = list(dict.fromkeys(result["column"] for result in results))
    rows = [["", *columns], ["---"] * (1 + len(columns))]
    rows += [[name, *(row.get(column, "") for column in columns)] for name, row in cells.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot(results: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    names = sorted({result["row"] for result in results})
    rows = -(-len(names) // 4)
    figure = Figure(figsize=(12, 2.2 * rows), layout="constrained")
    for index, name in enumerate(names):
        axes = figure.add_subplot(rows, 4, index + 1, title=name)
        axes.grid(alpha=0.3)
        for result in (result for result in results if result["row"] == name):
            curve = zip(*result["seconds_and_validation_return"], strict=True)
            axes.plot(*curve, label=result["column"])
    figure.axes[0].legend()
    figure.supxlabel("seconds of collecting and training")
    figure.supylabel("validation return")
    figure.savefig(path, dpi=80)


def main() -> None:
    suites = {
        suite.__name__: suite
        for suite in (
            targets,
            ablations,
            controls,
            signature,
            harder,
            dreamer,
            crafter,
            dagger,
            video,
            pusht,
        )
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--folder", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, on one thread each")
    parser.add_argument("--only", default="", help="train the runs so named, and save no results")
    flags = parser.parse_args()
    runs = [run for run in suites[flags.suite]() if flags.only in f"{run.row} {run.column}"]
    if flags.jobs > 1:
        os.environ["OMP_NUM_THREADS"] = "1"
    with ThreadPoolExecutor(flags.jobs) as pool:
        folder = flags.folder / flags.suite
        results = list(pool.map(lambda run: train(run, folder), runs))
    print(table(results))
    if flags.only:
        return
    (HERE / "results").mkdir(exist_ok=True)
    lines = "".join(json.dumps(result) + "\n" for result in results)
    (HERE / "results" / f"{flags.suite}.jsonl").write_text(lines)
    if flags.suite in ("targets", "signature", "dreamer"):
        plot(results, HERE / "results" / f"{flags.suite}.png")


if __name__ == "__main__":
    main()
