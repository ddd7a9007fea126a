"""Writes what the commands store by default: python -m tests.formats.write_auto NAME

That is small runs of `auto`, an export, an import, a run on that import, and a sweep. Never rewrite
a folder that a release has shipped.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import amago_like
from amago_like.cli import main
from tests.formats import envs

RUNS = {
    "discrete": (envs.Dial, {}),
    "continuous": (envs.Dial, {"continuous": True}),
    "discrete-memory": (envs.DarkDial, {}),
    "continuous-memory": (envs.DarkDial, {"continuous": True}),
    "action-memory": (envs.Boxes, {}),
    "market": (envs.Market, {}),
    "orders": (envs.Orders, {}),
}
SMALL = {
    "Experiment.epochs": 2,
    "Experiment.parallel_actors": 2,
    "Experiment.train_timesteps_per_epoch": 16,
    "Experiment.train_batches_per_epoch": 4,
    "Experiment.batch_timesteps": 32,
    "Experiment.learning_rate": 0.1,
    "Experiment.keep_checkpoints": 1,
    "Evaluator.final_episodes": 4,
    "Evaluator.max_time_share": None,
    "FFTstepEncoder.d_hidden": 8,
    "FFTstepEncoder.d_output": 8,
    "Actor.d_hidden": 8,
    "NCritics.d_hidden": 8,
}
SMALL_MEMORY = {"TformerTrajEncoder.d_model": 8, "TformerTrajEncoder.d_ff": 8}


def behaviour(policy, env):
    """Return the policy's actions in one seeded episode, and a sum over its weights."""
    (observation, _), reward, actions = env.reset(seed=0), 0, []
    for _ in range(6):
        action = policy.act(observation, reward)
        actions.append(np.ravel(action).tolist())
        observation, reward, *_ = env.step(action)
    weights = sum(parameter.abs().sum().item() for parameter in policy.agent.parameters())
    return {"actions": actions, "weights": weights}


def write_log(path):
    """Write 4 episodes of random play in `Dial` as a table."""
    env, rng, rows = envs.Dial(), np.random.default_rng(0), ["day,angle,turn,pay,cut"]
    for day in range(4):
        (angle,), _ = env.reset(seed=day)
        for _ in range(6):
            turn = rng.integers(3)
            (next_angle,), pay, _, cut, _ = env.step(turn)
            rows.append(f"{day},{angle:.3f},{turn},{pay:.3f},{int(cut)}")
            angle = next_angle
    Path(path).write_text("\n".join(rows) + "\n")


def write():
    expected = {}
    for name, (env, arguments) in RUNS.items():
        settings = SMALL | (SMALL_MEMORY if name.endswith("memory") else {})
        run = amago_like.train(env, env_kwargs=arguments, settings=settings, run_dir=name, seed=0)
        expected[name] = behaviour(run.policy(), env(**arguments))
        expected[name]["score"] = run.evaluate(4)["score"]
    for name in ("action-memory", "market", "orders"):
        amago_like.Run(name).export(f"{name}-export")

    write_log("log.csv")
    columns = "--observations angle --actions turn --reward pay --episode day --truncated cut"
    assert main(["import", "log.csv", *columns.split(), "--out", "import"]) == 0
    offline = {key: one for key, one in SMALL.items() if "train_timesteps" not in key}
    run = amago_like.train(
        data="import", settings=offline | SMALL_MEMORY, run_dir="offline", seed=0
    )
    expected["offline"] = behaviour(run.policy(), envs.Dial())

    flags = [f"--bind={key} = {value}" for key, value in SMALL.items()]
    flags += ["--env", "tests.formats.envs:Dial", "--grid", "Agent.gamma = [0.5, 0.9]"]
    assert main(["sweep", *flags, "--run-dir", "sweep", "--seeds", "0"]) == 0
    Path("expected.json").write_text(json.dumps(expected) + "\n")
    for best in Path().rglob("best"):  # it has the format of any other checkpoint
        shutil.rmtree(best)


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])
    target = Path(__file__).with_name(sys.argv[1]) / "auto"
    with tempfile.TemporaryDirectory() as scratch:  # runs record the paths that they were given
        os.chdir(scratch)
        write()
        shutil.copytree(scratch, target)
