"""Times SheepRL's DreamerV3 update beside ours, at the sizes of `amago-like bench dreamer`.

    python benchmarks/sheeprl_peer.py PYTHON

PYTHON is that of an environment with sheeprl 0.8 and setuptools<80. This script runs itself there,
so it imports amago_like and sheeprl only inside the functions that need them.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time


def _overrides(size: dict[str, int]) -> list[str]:
    model, units = "algo.world_model", size["units"]
    return [
        *("exp=dreamer_v3", "env=gym", "metric.log_level=0"),
        *("algo.cnn_keys.encoder=[]", "algo.cnn_keys.decoder=[]", "algo.mlp_keys.encoder=[state]"),
        *(f"algo.dense_units={units}", f"algo.mlp_layers={size['layers']}"),
        f"algo.per_rank_batch_size={size['rows']}",
        f"algo.per_rank_sequence_length={size['timesteps']}",
        f"{model}.recurrent_model.recurrent_state_size={size['memory']}",
        *(f"{model}.{part}_model.hidden_size={units}" for part in ("transition", "representation")),
        *(f"{model}.{part}_model.mlp_layers=1" for part in ("reward", "discount")),
        *(
            f"{model}.stochastic_size={size['variables']}",
            f"{model}.discrete_size={size['classes']}",
        ),
    ]


def measure(size: dict[str, int]) -> float:
    """Return SheepRL's updates a second."""
    import gymnasium as gym
    import hydra
    import torch
    from lightning import Fabric
    from omegaconf import OmegaConf
    from sheeprl.algos.dreamer_v3.agent import build_agent
    from sheeprl.algos.dreamer_v3.dreamer_v3 import train
    from sheeprl.algos.dreamer_v3.utils import Moments
    from sheeprl.utils.utils import dotdict

    with hydra.initialize_config_module("sheeprl.configs", version_base="1.3"):
        composed = hydra.compose("config", _overrides(size))
    config = dotdict(OmegaConf.to_container(composed, resolve=True))
    torch.distributions.Distribution.set_default_validate_args(False)  # as its own launcher does
    fabric, actions = Fabric(accelerator="auto", devices=1), (size["actions"],)
    observations = gym.spaces.Dict(state=gym.spaces.Box(0, 1, (size["observations"],)))
    *networks, slow_critic, _ = build_agent(fabric, actions, False, config, observations)
    parts = (config.algo.world_model, config.algo.actor, config.algo.critic)
    optimizers = [
        hydra.utils.instantiate(part.optimizer, params=network.parameters(), _convert_="all")
        for part, network in zip(parts, networks, strict=True)
    ]
    parts = (*networks, slow_critic, *fabric.setup_optimizers(*optimizers))
    shape, moments = (size["timesteps"], size["rows"]), Moments().to(fabric.device)
    flags = ("terminated", "truncated", "is_first")
    batch = {name: torch.zeros(*shape, 1) for name in flags} | {
        "state": torch.rand(*shape, size["observations"]),
        "rewards": torch.rand(*shape, 1),
        "actions": torch.eye(*actions)[torch.randint(*actions, shape)],
    }
    batch, spans = fabric.to_device(batch), []
    for _ in range(12):
        start = time.perf_counter()
        train(fabric, *parts, dict(batch), None, config, False, actions, moments)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        spans.append(time.perf_counter() - start)
    return 1 / statistics.median(spans[3:])


def compare(python: str) -> None:
    from amago_like.bench import measure as ours
    from amago_like.bench.cases import CASES, cases_named
    from amago_like.methods.dreamer import DreamerSize

    for name in cases_named(["dreamer"]):
        case = CASES[name]
        size = vars(DreamerSize(case.dreamer))
        size |= {"rows": case.batch_size, "timesteps": case.context + 1}
        size |= {"observations": ours.OBSERVATION_SIZE, "actions": ours.ACTION_COUNT}
        command = [python, "-I", __file__, python, "--measure", json.dumps(size)]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if done.returncode:
            sys.exit(f"{python} could not run SheepRL. It needs sheeprl 0.8 and setuptools<80.")
        theirs = float(done.stdout.splitlines()[-1])
        yardsticks = ours.in_new_process(ours.measure_yardsticks)
        rate = ours.in_new_process(ours.measure_case, name, yardsticks, [])["rate"]
        print(f"{name}: {rate:.2f} updates/s, and SheepRL {theirs:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="a Python that has SheepRL")
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.measure:
        print(measure(flags.measure))
    else:
        compare(flags.python)
