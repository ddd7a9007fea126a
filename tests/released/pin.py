"""Pins a release: python -m tests.released.pin NAME

It writes the public interface and seeded loss traces into a new folder. A pinned release is never
written again: add its checksums to test_released.py.
"""

import contextlib
import importlib
import inspect
import io
import json
import pkgutil
import re
import sys
import tempfile
from pathlib import Path

import gin
import torch
from gymnasium import spaces

import amago_like
from amago_like import Experiment, load_config
from amago_like.cli import main
from amago_like.settings import gin_state
from amago_like.settings.config_files import shipped_names
from tests.methods.presets import METHODS
from tests.support import TINY

INTERNAL = tuple(f"amago_like.{name}" for name in ("settings", "spaces", "cluster.", "cli.", "__"))
# Attributes that link the engine's own parts. No page names them, and their types are private.
WIRING = {"exchange", "other_exchange", "rollouts", "seed_was_given"}
COMMANDS = ("train", "evaluate", "report", "export", "data", "bench")
REGISTRIES = ("agents", "explorations", "traj_encoders", "tstep_encoders")
TRACED = METHODS | {
    "actor-critic, continuous": ("Agent.n_step = 2", "Experiment.batches_per_update = 2"),
    "actor-critic, recipe": ("Experiment.batch_size = None", "Experiment.batch_timesteps = 40"),
    "actor-critic, windows": ("Noise.longest = 30", "Experiment.padded_sampling = 'both'"),
    "actor-critic, mamba": ("Experiment.traj_encoder_type = @MambaTrajEncoder",),
    "multitask": ("Experiment.agent_type = @MultiTaskAgent", "Agent.fbc_filter_func = @exp_filter"),
    "ppo, transformer": (*METHODS["ppo"], "Experiment.traj_encoder_type = @TformerTrajEncoder"),
    "ppo, continuous, kl": (*METHODS["ppo"], "PPOAgent.kl_coeff = 0.5"),
    "dreamer, continuous": (*METHODS["dreamer"], "Experiment.train_ratio = 1"),
    "dagger, cloning": (*METHODS["dagger"], "Experiment.agent_type = @CloningAgent"),
}


def default_of(parameter):
    value = parameter.default
    if value is parameter.empty:
        return "required"
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", repr(value))


def signature_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [[one.name, one.kind.name, default_of(one)] for one in parameters]


def describe(target):
    if inspect.isroutine(target):
        return {"signature": signature_of(target)}
    if not inspect.isclass(target):
        return {}
    ours = [cls for cls in target.__mro__ if cls.__module__.startswith("amago_like")]
    names = sorted({name for cls in ours for name in vars(cls) if not name.startswith("_")})
    members = {name: getattr(target, name) for name in names}
    return {
        "signature": signature_of(target.__init__),
        "abstract": sorted(getattr(target, "__abstractmethods__", ())),
        "members": {
            name: signature_of(member) if inspect.isroutine(member) and callable(member) else None
            for name, member in members.items()
        },
    }


def flags_of(command):
    with contextlib.redirect_stdout(text := io.StringIO()), contextlib.suppress(SystemExit):
        main([command, "--help"])
    usage = text.getvalue().partition("\n\n")[0]
    choices = re.findall(r"(--[\w-]+) \{(.+?)\}", usage)
    with_choices = {f"{flag} {one}" for flag, listed in choices for one in listed.split(",")}
    return sorted({*re.findall(r"--[\w-]+", usage), *with_choices})


@contextlib.contextmanager
def tiny_experiment(*configs, bindings=()):
    gin.clear_config()
    load_config(*configs, TINY, bindings=bindings)
    with (
        tempfile.TemporaryDirectory() as folder,
        Experiment(ckpt_base_dir=folder, seed=0, verbose=False) as run,
    ):
        yield run


def interface():
    found = pkgutil.walk_packages(amago_like.__path__, "amago_like.")
    names = ["amago_like", *(one.name for one in found if not one.name.startswith(INTERNAL))]
    modules, objects = {}, {}
    for module in map(importlib.import_module, names):
        for name in getattr(module, "__all__", ()):
            target = vars(module).get(name)  # one that is made on demand may need an extra
            home = getattr(target, "__module__", None) if callable(target) else None
            key = f"{home}.{name}" if home and home.startswith("amago_like") else None
            modules.setdefault(module.__name__, {})[name] = key
            if key is not None:
                objects[key] = describe(target)
    with tiny_experiment() as run:
        run.learn()
    spellings = gin.config._REGISTRY._selector_map
    return {
        "modules": modules,
        "objects": objects,
        "attributes of a started Experiment": sorted(
            name for name in vars(run).keys() - WIRING if name[0] != "_"
        ),
        "gin names": {n: one.selector for n, one in spellings.items() if n.startswith("amago")},
        "gin settings": {
            name: {key: default_of(one) for key, one in gin_state.parameters_of(name).items()}
            for name in gin_state.registered()
            if name.startswith("amago_like.")
        },
        "configs": shipped_names(),
        "short names": {k: getattr(amago_like, f"list_registered_{k}")() for k in REGISTRIES},
        "flags": {command: flags_of(command) for command in COMMANDS},
    }


def trace(case):
    """The loss of each batch, and the counters, of a seeded run of three epochs."""
    torch.set_num_threads(1)
    with tiny_experiment(*["popgym"] * case.endswith("recipe"), bindings=TRACED[case]) as run:
        if "continuous" in case:
            gin.bind_parameter("Noise.action_space", spaces.Box(-1, 1, (2,)))
        run.start()
        if case.startswith("dreamer"):  # at first, its outer bins of 5e8 would magnify rounding
            bins = run.policy.two_hot.bins
            bins.copy_(torch.linspace(-4, 4, len(bins)))
        rows = list(run.learn())
    keys = ("train-update/Loss", "train-rollout/Average Total Return (Across All Env Names)")
    counters = {name: run.outcome[name] for name in ("total_frames", "gradient_steps")}
    return {key: [row[key] for row in rows if key in row] for key in keys} | counters


def random_draws():
    """Traces can agree only where torch's generator gives the same numbers."""
    generator = torch.Generator().manual_seed(0)
    kinds = ("uniform_", "normal_", "exponential_", "bernoulli_")
    return [getattr(torch.empty(64), kind)(generator=generator).sum().item() for kind in kinds]


def _write(path, sections):
    """An entry on each line, so that a search finds it."""
    parts = []
    for title, entries in sections.items():
        if isinstance(entries, dict):
            lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
            parts.append(f'"{title}": {{\n' + ",\n".join(lines) + "\n}")
        else:
            parts.append(f'"{title}": {json.dumps(entries)}')
    path.write_text("{\n" + ",\n".join(parts) + "\n}\n")


if __name__ == "__main__":
    (folder := Path(__file__).with_name(sys.argv[1])).mkdir()
    _write(folder / "interface.json", interface())
    traces = {case: trace(case) for case in TRACED}
    _write(folder / "traces.json", {"random draws": random_draws(), "traces": traces})
