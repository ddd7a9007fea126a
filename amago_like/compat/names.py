"""Where released modules have moved.

Imports, gin names and the class names in `policy.json` are all resolved through this one table.
Moving a public class to another module takes one entry.
"""

import functools
import importlib.util
import sys
from types import ModuleType

__all__: list[str] = []

_PACKAGE = "amago_like."
# A released module -> the modules or packages that now define its names.
_MOVED = {
    "engine.averaging": ["engine.callbacks.averaging"],
    "engine.callbacks": ["engine.callbacks.visuals"],
    "engine.collection": ["engine.acting.collection"],
    "engine.evaluation": ["engine.acting.evaluation"],
    "engine.exchange": ["engine.distributed.exchange"],
    "engine.learner": ["engine.learning.learner"],
    "engine.media": ["engine.logging.media"],
    "engine.optimizers": ["engine.learning.optimizers"],
    "engine.pacing": ["engine.distributed.pacing"],
    "engine.ranks": ["engine.distributed.ranks"],
    "engine.reporting": ["engine.logging.reporting"],
    "engine.run_folder": ["engine.run.folder"],
    "engine.schedule": ["engine.callbacks.base", "engine.run.schedule"],
    "engine.speedups": ["engine.learning.speedups"],
    "engine.suites": ["engine.callbacks.suites"],
    "engine.uploads": ["engine.callbacks.uploads"],
    "engine.weights": ["engine.checkpoints.weights"],
    "envs.histories": ["envs.vector.histories"],
    "envs.pool": ["envs.vector.pool"],
    "envs.sequence_wrapper": ["envs.vector.sequence_wrapper"],
    "envs.workers": ["envs.vector.workers"],
    "envs.wrapper": ["envs.wrappers.base"],
    "loading.dataset": ["loading.datasets.base", "loading.batch"],
    "loading.demonstrations": ["loading.importers.demonstrations"],
    "loading.disk": ["loading.datasets.disk"],
    "loading.loader": ["loading.datasets.loader"],
    "loading.minari": ["loading.importers.minari"],
    "loading.mixture": ["loading.datasets.mixture"],
    "loading.stream": ["loading.datasets.stream"],
    "loading.writer": ["loading.replay.writer"],
    "nets.activations": ["nets.layers.activations"],
    "nets.actors": ["nets.actor_critic.actors"],
    "nets.attention": ["nets.layers.attention"],
    "nets.continuous_dists": ["nets.policy_dists.continuous"],
    "nets.critics": ["nets.actor_critic.critics"],
    "nets.dist_base": ["nets.policy_dists.base"],
    "nets.joint_dist": ["nets.policy_dists.joint"],
    "nets.mamba": ["nets.traj_encoders.mamba"],
    "nets.packing": ["nets.layers.packing"],
    "nets.positions": ["nets.layers.positions"],
    "nets.selective_scan": ["nets.traj_encoders.selective_scan"],
    "nets.statistics": ["nets.layers.statistics"],
    "nets.traj_base": ["nets.traj_encoders.base"],
    "nets.tstep_auto": ["nets.tstep_encoders.auto"],
    "nets.tstep_base": ["nets.tstep_encoders.base", "compat.provenance"],
    "nets.tstep_cnn": ["nets.tstep_encoders.cnn"],
    "nets.tstep_ff": ["nets.tstep_encoders.ff"],
}
MOVED = {_PACKAGE + old: [_PACKAGE + new for new in homes] for old, homes in _MOVED.items()}


def spellings(module: str) -> list[str]:
    """Each module name under which something that `module` defines may have been stored.

    A module that has grown into a package keeps answering for its submodules.
    """
    if not module.startswith(_PACKAGE):
        return [module]
    places = [module, module.rpartition(".")[0]]
    return places + [old for old, homes in MOVED.items() if not set(homes).isdisjoint(places)]


class _ReleasedModule(ModuleType):
    """Looks its names up where they live now."""

    def __getattr__(self, name: str) -> object:
        homes = [importlib.import_module(home) for home in MOVED[self.__name__]]
        if name == "__all__":
            return [public for home in homes for public in home.__all__]
        for home in homes:
            if not name.startswith("__") and hasattr(home, name):
                return getattr(home, name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def import_submodule(package: str, name: str) -> ModuleType:
    """A package's `__getattr__`, since the release imported all its modules at once."""
    if name.isidentifier() and name[0] != "_" and importlib.util.find_spec(f".{name}", package):
        return importlib.import_module(f".{name}", package)
    raise AttributeError(f"module {package!r} has no attribute {name!r}")


def keep_released_modules(package: str) -> None:
    """Make its modules attributes, former ones too. The package's `__init__` calls it last."""
    vars(sys.modules[package])["__getattr__"] = functools.partial(import_submodule, package)
    for old in MOVED:
        parent, _, name = old.rpartition(".")
        if parent == package and old not in sys.modules:
            sys.modules[old] = _ReleasedModule(old)
            setattr(sys.modules[package], name, sys.modules[old])
