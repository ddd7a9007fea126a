import itertools
import os
import signal
from contextlib import ExitStack, suppress

import gin
import pytest
import torch

from amago_like import Experiment, load_config
from tests import simulated_cuda
from tests.simulated_cuda.card import card
from tests.support import CHILD_ENVIRONMENT, ROOT, TINY, Child, train_arguments

for name in ("WANDB_MODE", "WANDB_ERROR_REPORTING"):
    os.environ[name] = CHILD_ENVIRONMENT[name]


def seed_range(text):
    first, dash, last = text.partition("-")
    seeds = range(int(first), int(last if dash else first) + 1)
    if not seeds:
        raise ValueError(text)
    return seeds


def pytest_addoption(parser):
    parser.addoption(
        "--probe-seeds",
        type=seed_range,
        metavar="FIRST[-LAST]",
        help="run each test marked `probe` once for each of these seeds, such as 0-9 (default: 0)",
    )


def pytest_generate_tests(metafunc):
    seeds = metafunc.config.getoption("--probe-seeds")
    if seeds and metafunc.definition.get_closest_marker("probe"):
        metafunc.parametrize("probe_seed", seeds, indirect=True, ids="seed{}".format)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("simulated") and not simulated_cuda.is_installed():
        pytest.skip("needs the simulated card")


@pytest.fixture(autouse=True)
def fresh_process_state():
    gin.clear_config()
    torch.set_num_threads(1)
    yield
    gin.clear_config()
    faults, card.faults = card.faults, []
    assert not faults


@pytest.fixture(autouse=True, scope="session")
def own_caches(tmp_path_factory):
    """Features are cached in a folder of the tests', and no usage is reported."""
    home = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    variables = {
        "HF_HOME": os.environ.get("HF_HOME", os.path.join(home, "huggingface")),
        "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache")),
        "XDG_STATE_HOME": str(tmp_path_factory.mktemp("state")),
        "WANDB_DATA_DIR": str(tmp_path_factory.mktemp("wandb")),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    os.environ.update(variables)
    CHILD_ENVIRONMENT.update(variables)


@pytest.fixture
def probe_seed(request):
    """Each of --probe-seeds in turn for a probe, and otherwise 0."""
    return getattr(request, "param", 0)


@pytest.fixture
def experiment(tmp_path, probe_seed):
    """Makes started, tiny experiments, each in a new folder unless `run_name` is given."""
    numbers = itertools.count()
    with ExitStack() as stack:

        def make(*bindings, cls=Experiment, **options):
            load_config(TINY, bindings=bindings)
            defaults = {"run_name": f"run{next(numbers)}", "seed": probe_seed, "verbose": False}
            made = stack.enter_context(cls(ckpt_base_dir=tmp_path, **defaults | options))
            made.start()
            return made

        yield make


@pytest.fixture
def launch(tmp_path):
    """Starts Python processes, and kills whatever is left of them afterwards."""
    children = []

    def start(*arguments, **options):
        children.append(Child(tmp_path / f"child{len(children)}.log", *arguments, **options))
        return children[-1]

    yield start
    for child in children:
        if child.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(child.process.pid, signal.SIGKILL)
            child.process.kill()  # it may not have had a group of its own yet
            child.process.wait()


@pytest.fixture
def train(launch):
    """Starts examples/train.py on the tiny config."""

    def start(run_dir, *flags, variables=None, **settings):
        arguments = train_arguments(run_dir, *flags, **settings)
        return launch(ROOT / "examples" / "train.py", *arguments, fork=True, **variables or {})

    return start
