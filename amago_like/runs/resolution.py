"""Decides where each setting of a `train` command comes from, in `resolve`.

There is one rule. Later layers win:

1. the defaults of the classes, some of which `AutoAgent` and `MultiTaskAgent` replace;
2. the recipe, or for a resume, the settings of the run so far;
3. the configs, in order;
4. the flags, then each --bind, then the `settings` of `train`. A resume keeps the earlier ones.

Other settings are implied, and never replace one that the user gave. `resolve` adds those that
follow from --data, --init-from and the limits. Two modules add those that need the env or the run
folder: `runs.sizing` and `engine.checkpoints.as_trained`. The flags of Accelerate's launcher come
in through `follow_launcher`.

Each binding carries its source (see `settings.layers`), which the run's settings.gin records.
"""

import math
import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import gin

from amago_like.agent.blueprint import Blueprint
from amago_like.engine.checkpoints.opening import StoredSettings, merged_env_kwargs
from amago_like.engine.checkpoints.reading import as_on_main
from amago_like.engine.checkpoints.saved_settings import bound_values
from amago_like.engine.distributed.ranks import Ranks, make_accelerator
from amago_like.engine.run.folder import RunFolder
from amago_like.envs.makers import unless_bound
from amago_like.errors import ConfigError, FormatError
from amago_like.experiment import Experiment
from amago_like.registry import get_agent_cls
from amago_like.settings import gin_state
from amago_like.settings.config_files import (
    ENV_KEYS,
    ConfigReader,
    choose_recipe,
    install_checked,
    recipes_in,
)
from amago_like.settings.gin_state import value_in
from amago_like.settings.layers import (
    BIND,
    DEFAULT,
    FLAG,
    PYTHON,
    SETTINGS,
    UNRECORDED,
    Binding,
    Layer,
    option,
    with_implied,
)
from amago_like.system.devices import choose_device
from amago_like.system.files import PathLike, read_json
from amago_like.system.redaction import note_secrets, redact

# Each is the name of a setting, and a reason in summary.json for which a run stops.
LIMITS = ("epochs", "budget", "max_minutes", "target_score")
_METHODS = ("ppo", "dreamer")  # each is the short name of an agent, and the config that it needs
_TYPED = (FLAG, BIND, SETTINGS)
_AGENT, _STEPS = option("agent_type"), option("train_timesteps_per_epoch")
_ENV, _ENV_KWARGS = option("make_train_env"), option("env_kwargs")
_COLLECT, _EPOCHS_BEFORE_COLLECTING = option("collect_after_data"), 64
_WITHOUT_COLLECTING = {"Experiment.train_ratio": None, "DAgger.demonstrations": 0}
# A process sets these for its role, or copies them from its agent.
_SET_BY_THE_RUN = ("start_collecting_at_epoch", "always_save_latest", "critic_loss_weight")


class Resolution(NamedTuple):
    """What there is to know about a command's settings, once they are bound.

    Attributes:
        recipe: The recipe that was read. A run that starts from a record reads none.
        remark: What the user should be told, or "".
    """

    recipe: str | None
    remark: str


def resolve(
    configs: Sequence[PathLike],
    flags: Mapping[str, object],
    bindings: Sequence[str],
    settings: Mapping[str, object],
    is_actor: bool = False,
) -> Resolution:
    """Make a command's settings gin's only bindings."""
    gin.clear_config()
    reader = ConfigReader(settings.get(key) for key in ENV_KEYS)
    typed = reader.read_values(flags, FLAG)
    if value_in(typed, option("resume")) and option("run_name") in typed:
        StoredSettings(_folder_of(typed)).import_own_code(reader)
    configured = reader.read_configs(configs)
    typed |= reader.read_lines(bindings, BIND) | reader.read_values(settings, SETTINGS)

    policy = _policy_to_start_from(configured | typed)
    configured = _method_config(reader, configured | typed, policy) | configured
    command = configured | typed

    earlier = _earlier_settings(reader, command, is_actor)
    recipe = None if earlier or reader.has_read_a_record else choose_recipe(reader.recipes)
    base = earlier
    if recipe is not None:
        # gin now holds only what the modules that the configs import have bound.
        base = _read_recipe(reader, recipe, command) | gin_state.current_layer()
    typed_before = {key: one for key, one in earlier.items() if one.source in (*_TYPED, PYTHON)}
    resolved = base | configured | typed_before | typed

    implied = {key: one for key, one in earlier.items() if one.source.startswith("implied ")}
    if value_in(command, _COLLECT) and earlier:
        resolved, implied = _begin_to_collect(resolved, implied, reader)
    elif option("data_from") not in earlier:
        implied |= _implied_by_data(resolved)
    if policy is not None:
        implied |= _architecture_of(policy, reader, resolved)
    resolved = _implied_by_limits(resolved) | with_implied(resolved, implied)
    resolved |= _env_kwargs(resolved, earlier, command, [*bindings, *settings])

    install_checked(resolved)
    note_secrets(bound_values())
    return Resolution(recipe, _describe_kept(resolved, typed))


# The recipe


def _read_recipe(reader: ConfigReader, name: str, command: Layer) -> Layer:
    """Read a recipe. `auto` has a further file for --config gpu, and one for offline runs."""
    additions = []
    if name == "auto" and "config gpu" in reader.files:
        additions.append("auto_gpu")
    steps = value_in(with_implied(command, _implied_by_data(command)), _STEPS)
    if name == "auto" and (steps == 0 or value_in(command, _COLLECT)):
        additions.append("auto_offline")
    return reader.read_recipe(name, additions)


def _method_config(reader: ConfigReader, command: Layer, policy: Blueprint | None) -> Layer:
    """Read the config of PPO or Dreamer, if the command gives that short name or such a policy."""
    if reader.recipes or reader.has_read_a_record:
        return {}
    agent = value_in(command, _AGENT)
    for name in _METHODS:
        is_adopted = policy is not None and policy.agent_type is get_agent_cls(name)
        if str(agent).lower() == name or (agent is None and is_adopted):
            return reader.read_configs([name])
    return {}


# A resume


def _folder_of(command: Layer) -> RunFolder:
    """Return the folder whose settings a resume takes."""
    parent = value_in(command, option("ckpt_base_dir")) or Experiment.ckpt_base_dir
    own = Path(parent, str(value_in(command, option("run_name"))))
    # The seeds of one `--seeds` are averaged, so those not yet begun follow the others.
    seeds = (own.parent if own.name.startswith("seed-") else own).glob("seed-*")
    candidates = map(RunFolder, [own, *sorted(seeds)])
    return next((folder for folder in candidates if folder.settings.is_file()), RunFolder(own))


@contextmanager
def _on_any_rank(folder: RunFolder, command: Layer) -> Iterator[RunFolder]:
    """Yield a folder with the main rank's records, since ranks need not share a disk."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield folder
        return
    timeout = value_in(command, option("rank_timeout_minutes"))
    device = choose_device(value_in(command, option("device")) or "auto")
    make_accelerator(device, timeout_minutes=timeout)  # which joins the other ranks
    with as_on_main(folder, Ranks(timeout)) as copy:
        yield copy


def _earlier_settings(reader: ConfigReader, command: Layer, is_actor: bool) -> Layer:
    """Return the settings of the run so far. An actor takes only its learner's presets."""
    resumes = value_in(command, option("resume"))
    if not (resumes or is_actor) or value_in(command, option("run_name")) is None:
        return {}
    with _on_any_rank(_folder_of(command), command) as folder:
        if not folder.settings.is_file():
            return {}
        stored = StoredSettings(folder)
        stored.import_own_code(reader)
        earlier = stored.load(reader, command, presets_only=not resumes)
        outdated = _outdated_options(folder, stored, earlier, command)

    # A config that is given again is read again, so a line that was deleted from it is gone.
    reread = [key for key, one in earlier.items() if one.source in reader.files]
    recipes = recipes_in(earlier)
    recipe = _read_recipe(reader, choose_recipe(recipes), command) if reread and recipes else {}
    dropped = {*reread, *map(option, outdated)}
    kept = {k: one for k, one in earlier.items() if k not in dropped and one.source != DEFAULT}
    return kept | {key: recipe[key] for key in reread if key in recipe}


def _outdated_options(
    folder: RunFolder, stored: StoredSettings, earlier: Layer, command: Layer
) -> set[str]:
    """Return the options of the run so far that do not hold for this start."""
    sources = {key.name: one.source for key, one in earlier.items() if key == option(key.name)}
    outdated = {name for name in _SET_BY_THE_RUN if sources.get(name) in (PYTHON, UNRECORDED)}
    if sources.get("epochs", "").startswith("implied "):
        outdated.add("epochs")
    if folder.states_by_epoch():
        outdated.add("init_from")
    # A new limit takes the place of the one that has stopped the run.
    if any(option(name) in command for name in LIMITS):
        with suppress(FileNotFoundError, FormatError):  # the run itself warns of a damaged summary
            outdated |= {str(read_json(folder.summary).get("stopped_by"))}.intersection(LIMITS)
    old_env, new_env = stored.literal(str(_ENV)), command.get(_ENV, Binding(None, DEFAULT)).value
    if isinstance(old_env, str) and isinstance(new_env, str) and old_env != new_env:
        outdated.add("env_kwargs")
    return outdated


def _describe_kept(resolved: Layer, typed: Layer) -> str:
    """List the flags and bindings of an earlier start that this command does not repeat."""
    kept = [
        f"{key}={redact(value, str(key))!r}"
        for key, (value, source) in resolved.items()
        if source in _TYPED and key not in typed
    ]
    lines = textwrap.indent(textwrap.fill(", ".join(kept), 96), "    ")
    return f"As in the run so far:\n{lines}" if kept else ""


# Settings that follow from flags


def _implied_by_data(settings: Layer) -> Layer:
    """Turn collecting off if there is --data, unless the user asks for it."""
    if value_in(settings, option("data_from")) is None:
        return {}
    if value_in(settings, _COLLECT):
        first = Binding(_EPOCHS_BEFORE_COLLECTING, "implied by --collect")
        return {option("start_collecting_at_epoch"): first}
    implied = {_STEPS: Binding(0, "implied by data")}
    if with_implied(settings, implied)[_STEPS] is implied[_STEPS]:
        for name, value in _WITHOUT_COLLECTING.items():
            if gin_state.key_of(name) in settings:
                implied[gin_state.key_of(name)] = Binding(value, "implied by data")
    return implied


def _begin_to_collect(settings: Layer, implied: Layer, reader: ConfigReader) -> tuple[Layer, Layer]:
    """Undo what --data implied for a run that has learned from it, and is resumed to collect."""
    undone = [key for key, one in settings.items() if one.source == "implied by data"]
    recipe = reader.read_recipe(choose_recipe(recipes_in(settings)))
    settings = {key: one for key, one in settings.items() if key not in undone}
    settings |= {key: recipe[key] for key in undone if key in recipe}
    return settings, {key: one for key, one in implied.items() if key not in undone}


def _implied_by_limits(settings: Layer) -> Layer:
    """Lift the default number of epochs for a run that has a budget or a time limit."""
    for name in ("budget", "max_minutes"):
        if value_in(settings, option(name)) is not None:
            return {option("epochs"): Binding(math.inf, f"implied by {name}")}
    return {}


def _env_kwargs(resolved: Layer, earlier: Layer, command: Layer, typed: Sequence[str]) -> Layer:
    """Merge the env's arguments with the run's, and leave out those that --bind overrides."""
    if _ENV_KWARGS not in resolved:
        return {}
    stored = value_in(resolved | earlier, _ENV_KWARGS) if _ENV_KWARGS in earlier else None
    given = value_in(resolved | command, _ENV_KWARGS) if _ENV_KWARGS in command else None
    if not isinstance(stored, dict | None) or not isinstance(given, dict | None):
        return {}  # the check of the settings will say what is wrong
    merged = merged_env_kwargs(stored or {}, given or {})
    kwargs = unless_bound(merged, value_in(resolved, _ENV), typed)
    return {_ENV_KWARGS: Binding(kwargs or None, resolved[_ENV_KWARGS].source)}


def _policy_to_start_from(command: Layer) -> Blueprint | None:
    """Read the description of the policy that --init-from names, if it has one."""
    path = value_in(command, option("init_from"))
    if path is None:
        return None
    # Where a class of the policy is not imported, loading the weights will say what does not fit.
    with _on_any_rank(RunFolder(str(path)), command) as folder, suppress(ConfigError):
        return Blueprint.read(folder.description) if folder.description else None
    return None


def _architecture_of(policy: Blueprint, reader: ConfigReader, settings: Layer) -> Layer:
    """Return the settings under which the weights of the policy fit."""
    values = policy.architecture()
    if _AGENT in settings and not settings[_AGENT].source.startswith("recipe "):
        del values[str(_AGENT)]  # a method may adopt the weights of another
    path = value_in(settings, option("init_from"))
    return reader.read_values(values, f"implied by the architecture of {path}")
