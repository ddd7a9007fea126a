"""What each part of the published DAgger scheme buys on MiniHack, at the same number of updates.

    python benchmarks/dagger_scheme.py

Each policy is scored twice: taking one action of each plan, and taking four.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import gin
import numpy as np
from scores import HERE, Run, train

from amago_like import load_config

PAIRED = ["DAgger.labels = 'episodes'", "DiffusionPlanner.replan_every = 4"]
SCHEMES = {
    "paired episodes, filtered": PAIRED,
    "paired episodes, all": [*PAIRED, "DAgger.efficiency = 1e-9"],  # no win is efficient enough
    "states": [],
}


def evaluate(place: Path, env_ids: list[str], actions: int) -> dict[str, Any]:
    if not (saved := place / f"{actions}-actions.json").exists():
        settings = [
            f"id/minihack_tasks.env_ids = {env_ids}",
            f"DiffusionPlanner.replan_every = {actions}",
        ]
        command = [sys.executable, "-m", "amago_like", "evaluate", str(place), "--json"]
        command += ["--episodes=100", *(f"--bind={setting}" for setting in settings)]
        saved.write_bytes(subprocess.check_output(command))
    return json.loads(saved.read_text())["metrics"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--folder", type=Path, default=Path("runs/benchmarks/dagger_scheme"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    flags, results = parser.parse_args(), []
    load_config("dagger_minihack")
    suites = {s: gin.query_parameter(f"{s}/minihack_tasks.env_ids") for s in ("id", "ood")}
    for seed in flags.seeds:
        for name, settings in SCHEMES.items():
            binds = (f"--bind={s}" for s in [*settings, "Experiment.callbacks = [@EMA()]"])
            run = Run(name, f"seed {seed}", ("--config=dagger_minihack", f"--seed={seed}", *binds))
            results.append(result := train(run, flags.folder))
            for actions in (1, 4):
                scored = evaluate(run.place_in(flags.folder), suites["id"] + suites["ood"], actions)
                result[f"{actions} of each plan"] = scored
                for suite, env_ids in suites.items():
                    wins = np.mean([scored[f"Average Success in {one}"] for one in env_ids])
                    print(f"{name}, seed {seed}, {actions} of each plan, {suite}: {wins:.1%}")
    lines = "".join(json.dumps(result) + "\n" for result in results)
    (HERE / "results" / "dagger_scheme.jsonl").write_text(lines)


if __name__ == "__main__":
    main()
