"""Gives each of our readers damaged files, which it must load or refuse in one line.

    python benchmarks/fuzz.py --seconds 180        for each reader

A file is damaged in its bytes, or in one value of its JSON or gin. The process may take 2 GB more
than it has at the start, and a file 10 seconds of CPU. Each kind of failure is saved once.
"""

import argparse
import json
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

from amago_like import Run, load_policy
from amago_like.errors import ConfigError
from amago_like.loading import read_trajectories
from amago_like.runs.launch import TrainRequest, configure

SAMPLES = Path(__file__).resolve().parent.parent / "tests" / "formats"
VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    0.5,
    10**6,
    2**31,
    2**63,
    1e308,
    "",
    "x",
    "\0",
    [],
    {},
    [[]],
    [-1],
]
GIN_VALUES = [*map(repr, VALUES), "@x", "@Agent", "@Agent()", "%x", "[", "'", "{[]: 1}", "- 'a'"]


def damage_bytes(data: bytes, rng: random.Random) -> bytes:
    changed = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, length = rng.randrange(len(changed) + 1), rng.choice([1, 1, 1, 4, 64])
        noise = rng.choice([rng.randbytes(length), b"\xff" * length, b"9" * length, bytes(length)])
        changed[at : at + rng.choice([length] * 5 + [0, len(changed)])] = noise
    return bytes(changed)


def damage_value(value: Any, rng: random.Random) -> Any:
    """One part, at any depth, is replaced or dropped. Text that holds JSON is entered too."""
    if isinstance(value, str) and value[:1] in ("[", "{") and value[-1] in "]}":
        return json.dumps(damage_value(json.loads(value), rng))
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.05:
        return rng.choice(VALUES)
    key = rng.choice(list(value if isinstance(value, dict) else range(len(value))))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = damage_value(value[key], rng)
    return value


def damage(path: Path, data: bytes, rng: random.Random) -> bytes:
    if rng.random() < 0.3 or path.suffix in (".npz", ".pt"):
        return damage_bytes(data, rng)
    if path.suffix == ".json":
        return json.dumps(damage_value(json.loads(data), rng)).encode()
    if path.suffix == ".gin":
        place = rng.choice(list(re.finditer(rb"(?<= = ).*", data)))
        return data[: place.start()] + rng.choice(GIN_VALUES).encode() + data[place.end() :]
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    if rng.random() < 0.5:
        header["__metadata__"] = damage_value(header["__metadata__"], rng)
    else:
        header = damage_value(header, rng)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[end:]


def act_once(file: Path) -> None:
    policy = load_policy(file.parent)
    policy.act(policy._blueprint.observation_space.sample())


def plan_resume(file: Path) -> None:
    configure(TrainRequest(run_dir=file.parent.parent, resume=True, bind=["import tests.probes"]))


# The samples that each is given, and what a user does with one.
READERS: dict[str, tuple[str, Callable[[Path], object]]] = {
    "trajectories": ("*/trajectories/*/*", read_trajectories),
    "policy.json": ("v1/*/export/policy.json", act_once),
    "weights": ("v1/*/export/policy.safetensors", act_once),
    "settings": ("*/*/ckpts/settings.*", plan_resume),
    "summary.json": ("*/*/summary.json", lambda file: Run(file.parent).findings),
}


def _give_up(*_: object) -> None:
    raise KeyboardInterrupt("It took over 10 seconds.")


def fuzz(name: str, folder: Path, rng: random.Random, goes_on: Callable[[int], bool]) -> Counter:
    pattern, read = READERS[name]
    files, outcomes = sorted((folder / "samples").glob(pattern)), Counter[str]()
    while goes_on(outcomes.total()):
        original = (file := rng.choice(files)).read_bytes()
        file.write_bytes(damaged := damage(file, original, rng))
        signal.setitimer(signal.ITIMER_PROF, 10)
        try:
            try:
                read(file)
                outcomes["loaded"] += 1
            except ConfigError as error:
                if "\n" in str(error).partition("\n  In call to configurable")[0]:
                    raise
                outcomes["refused"] += 1
        except BaseException as error:  # noqa: BLE001  (it is what this looks for)
            frames = [f for f in traceback.extract_tb(error.__traceback__) if "amago_like" in f[0]]
            kind = f"{type(error).__name__} in {frames[-1].name if frames else read.__name__}"
            if kind not in outcomes:
                (folder / f"{kind} {file.name}").write_bytes(damaged)
                print(f"{name}: {kind}: {str(error)[:200]!r}")
            outcomes[kind] += 1
        signal.setitimer(signal.ITIMER_PROF, 0)
        file.write_bytes(original)
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seconds", type=float, default=180, help="of CPU, for each reader")
    parser.add_argument("--files", type=int, default=sys.maxsize, help="for each reader, at most")
    parser.add_argument("--readers", nargs="+", choices=list(READERS), default=list(READERS))
    parser.add_argument("--seed", type=int, default=0)
    flags, folder = parser.parse_args(), Path(tempfile.mkdtemp(prefix="fuzz-"))
    shutil.copytree(SAMPLES, folder / "samples")
    sys.path.insert(0, str(SAMPLES.parent.parent))  # the samples import the tests' envs
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, _give_up)
    resource.setrlimit(resource.RLIMIT_AS, 2 * (psutil.Process().memory_info().vms + 2 * 10**9,))
    failures = 0
    for name in flags.readers:
        end = time.process_time() + flags.seconds

        def goes_on(done: int, end: float = end) -> bool:
            return done < flags.files and time.process_time() < end

        outcomes = fuzz(name, folder, random.Random(flags.seed), goes_on)
        print(f"{name}: {dict(outcomes)}", flush=True)
        failures += outcomes.total() - outcomes["loaded"] - outcomes["refused"]
    if failures:
        sys.exit(f"{failures} files failed. One of each kind is in {folder}.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
