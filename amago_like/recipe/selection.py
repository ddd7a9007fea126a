"""Which recipe a command starts from, and where the choices of `auto` come from."""

import os
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import gin

from amago_like.agent.auto import AutoAgent
from amago_like.agent.blueprint import Blueprint, from_json_value
from amago_like.engine.checkpoints.opening import stored_settings
from amago_like.engine.checkpoints.reading import as_on_main
from amago_like.engine.checkpoints.saved_settings import env_kwargs_of, settings_by_source
from amago_like.engine.logging.reporting import Console
from amago_like.engine.run.folder import EXPORTED_DESCRIPTION, RunFolder
from amago_like.engine.run.options import Options
from amago_like.envs.makers import unless_bound
from amago_like.errors import FormatError
from amago_like.experiment import Experiment
from amago_like.files import PathLike
from amago_like.recipe.choices import ADJUSTED, Choice, adjust, choose, is_set_on_agent
from amago_like.recipe.earlier import Remembered, adopt_architecture, blueprint_of
from amago_like.registry import get_agent_cls
from amago_like.settings import gin_state
from amago_like.settings.config_files import (
    ENV_KEYS,
    PROBE,
    SETTINGS,
    bind,
    resolve_settings,
    suggest_settings,
)
from amago_like.settings.stored import Command

__all__: list[str] = []

AUTO, POPGYM = "auto", "popgym"
_ADD_ONS = {"gpu"}  # shipped configs that go with any recipe
_METHODS = ("ppo", "dreamer")  # each names an agent, and the config that it needs
_STEPS = "Experiment.train_timesteps_per_epoch"
_WITHOUT_COLLECTING = {"Experiment.train_ratio": None, "DAgger.demonstrations": 0}
_OF_ONE_ENV = {"AutoAgent.horizon", "Evaluator.random_score"}
# What `AutoAgent` has no use for. Someone who sets one of them wants `Agent`.
_OF_AGENT_ALONE = (
    *("fake_filter", "critic_type", "actor_type", "num_critics_td", "n_step"),
    *("use_target_actor", "pass_obs_keys_to_actor"),
)


def resolve_with_recipe(
    configs: Sequence[PathLike],
    flags: Mapping[str, object],
    bindings: Sequence[str],
    settings: Mapping[str, object] | None = None,
) -> None:
    """Make these gin's only bindings, on top of their recipe and of what a resumed run had."""
    with ExitStack() as copies:
        _resolve(configs, flags, bindings, settings, lambda one: _as_on_main(one, copies))


def _as_on_main(folder: RunFolder, copies: ExitStack) -> RunFolder:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return folder
    with _plan() as plan:
        return copies.enter_context(as_on_main(folder, plan.ranks))


def _resolve(
    configs: Sequence[PathLike],
    flags: Mapping[str, object],
    bindings: Sequence[str],
    settings: Mapping[str, object] | None,
    shared: Callable[[RunFolder], RunFolder],
) -> None:
    layers: dict[str, Any] = {"flags": flags, "bindings": bindings, "settings": settings}
    layers["configs"] = own = [name for name in configs if name != AUTO]

    def resolve(recipe: str | None = None) -> set[str]:
        gin.clear_config()
        return resolve_settings(recipe=recipe, **layers)

    command = Command.of(own, bindings, {**flags, **(settings or {})})
    layers["envs"] = _envs_on_record(flags, command)
    shipped, remembered = resolve(), _remembered(own, command, shared)
    path = _bound("init_from")
    source = None if path is None else blueprint_of(shared(RunFolder(str(path))))
    if not shipped - _ADD_ONS and (method := _method_config(source, remembered, layers)):
        layers["configs"] = [method, *own]
    if remembered:
        layers["beneath_configs"], layers["beneath_flags"] = map(remembered.layer, (True, False))
    shipped = resolve()
    is_auto = AUTO in (*configs, *shipped) or (remembered and remembered.used_auto)
    recipe, remark = (AUTO, "") if is_auto else _recipe_for(shipped, remembered)
    resolve(recipe)
    _settle_env_kwargs(remembered, [*bindings, *(settings or ())])
    if _bound("data_from") is not None and not (remembered and remembered.collects_beside_data):
        _learn_from_data_alone(command)
    lines = [f"Starting from the recipe {POPGYM}, since {remark}."] if remark else []
    if remembered and (kept := remembered.describe()):
        lines.append(_listed("As in the run so far:", kept))
    if recipe == AUTO or lines:
        with _plan() as plan:
            console = Console(plan.verbose and plan.ranks.is_main)
            lines += _fit_to_env(plan) if recipe == AUTO else []
        for line in lines:
            console.say(line)
    if source is not None:
        adopt_architecture(source, str(path))


def _learn_from_data_alone(command: Command) -> None:
    """Turn off the collecting that a config asks for, unless the user's own lines ask for it."""

    def is_typed(key: str) -> bool:
        return key in command.keys or gin_state.source_of(key) in ("--bind", SETTINGS)

    if is_typed(_STEPS):
        return
    with gin_state.attributed_to("implied by data"):
        bind(_STEPS, 0)
        for key, value in _WITHOUT_COLLECTING.items():
            if gin_state.source_of(key) is not None and not is_typed(key):
                bind(key, value)


def _settle_env_kwargs(remembered: Remembered | None, typed: Sequence[str]) -> None:
    given: Any = _bound("env_kwargs") or {}
    if isinstance(given, dict):
        keeps = remembered and remembered.keeps_env_kwargs
        merged = env_kwargs_of(remembered.folder, given) if remembered and keeps else given
        if (kwargs := unless_bound(merged, _bound("make_train_env"), typed)).keys() != given.keys():
            with gin_state.attributed_to(gin_state.source_of("Experiment.env_kwargs") or "flag"):
                bind("Experiment.env_kwargs", kwargs or None)


def _listed(heading: str, items: Sequence[str]) -> str:
    return f"{heading}\n" + textwrap.indent(textwrap.fill(", ".join(items), 96), "    ")


def _fit_to_env(plan: Experiment) -> list[str]:
    """Bind the choices of `auto`. Returns what to say of them."""
    plan.check_options()
    choices, are_new = plan.ranks.on_main(lambda: _choices_for(plan))
    lines = []
    for reason, settings in [*choices, *adjust(plan)]:
        if (free := suggest_settings(settings, reason)) and are_new:
            shown = [f"{key}={getattr(value, '__name__', value)}" for key, value in free.items()]
            lines.append(_listed(f"Probe: {reason}.", shown))
    return lines


def _remembered(
    configs: Sequence[PathLike], command: Command, shared: Callable[[RunFolder], RunFolder]
) -> Remembered | None:
    """With only the new command's settings bound."""
    if not _bound("resume") or (name := _bound("run_name")) is None:
        return None
    own = RunFolder(Path(str(_bound("ckpt_base_dir") or Options.ckpt_base_dir), str(name)))
    # The seeds of one `--seeds` are averaged, so those not yet begun follow the others.
    parent = own.path.parent if own.path.name.startswith("seed-") else own.path
    candidates = [own, *map(RunFolder, sorted(parent.glob("seed-*")))]
    folder = shared(next((one for one in candidates if one.settings.is_file()), own))
    if not folder.settings.is_file():
        return None
    stored = stored_settings(folder, command)
    return Remembered(folder, stored, configs, gin_state.bound(Experiment))


def _envs_on_record(flags: Mapping[str, object], command: Command) -> list[object]:
    """A resume may bind the arguments of an env that only its folder names."""
    if "Experiment.resume" not in flags or ENV_KEYS[0] in command.keys:
        return []
    place = [str(flags.get(f"Experiment.{name}")) for name in ("ckpt_base_dir", "run_name")]
    folder = RunFolder(Path(*place))
    stored_settings(folder, command)  # which refuses an env that may not be imported
    keys = [key for key in ENV_KEYS if key not in command.keys]
    return [values.get(key) for values in settings_by_source(folder).values() for key in keys]


def _method_config(
    source: Blueprint | None, remembered: Remembered | None, layers: Mapping[str, Any]
) -> str | None:
    """That of an agent which is asked for by its short name, or whose weights are adopted."""
    agent = _bound("agent_type")
    by_name = re.search(r"agent_type\s*=\s*[\"']", "\n".join(layers["bindings"]))
    if agent is None and source is not None and remembered is None:
        agent = source.agent_type
    elif not (by_name or "Experiment.agent_type" in (layers["settings"] or ())):
        return None  # a class that is bound in gin comes with settings of the user's own
    agent = getattr(agent, "func", agent)
    return next((name for name in _METHODS if get_agent_cls(name) is agent), None)


def _plan() -> Experiment:
    """One that is never started, so the user's callbacks and datasets are not built for it."""
    bindings = gin_state.current_bindings()
    for name in ("callbacks", "dataset", "val_dataset"):
        bindings.get(("", gin_state.gin_name(Experiment)), {}).pop(name, None)
    with gin_state.only(bindings):
        return Experiment()


def _recipe_for(shipped: set[str], remembered: Remembered | None) -> tuple[str | None, str]:
    """With only the user's settings bound. A remark says why, where it would not be expected."""
    agent = _bound("agent_type")
    if isinstance(agent, type) and issubclass(agent, AutoAgent):
        return AUTO, ""
    if shipped - _ADD_ONS:
        return POPGYM, ""
    if remembered:  # a script's run may have had none; the release wrote its own out in full
        return POPGYM if f"recipe {POPGYM}" in settings_by_source(remembered.folder) else None, ""
    if agent is not None:
        return POPGYM, ""
    for name in _OF_AGENT_ALONE:
        if is_set_on_agent(name):
            return POPGYM, f"Agent.{name} is set, which the agent of {AUTO} does not use"
    with _plan() as plan:
        return plan.ranks.on_main(lambda: _recipe_after(_earlier_run(plan)))


def _recipe_after(earlier: RunFolder | None) -> tuple[str, str]:
    if earlier is None or _used_auto(earlier):
        return AUTO, ""
    return POPGYM, f"{earlier.path} was not trained with {AUTO}"


def _bound(option: str) -> object:
    return gin_state.resolve(gin_state.bound(Experiment).get(option))


def _earlier_run(plan: Experiment) -> RunFolder | None:
    """The run that this one continues, acts for, or takes its first weights from."""
    if plan.run_name is not None and (plan.folder.holds_a_run() or plan.folder.config.exists()):
        return plan.folder
    if plan.init_from is not None and (source := RunFolder(plan.init_from)).path.exists():
        return source
    return None


def _used_auto(folder: RunFolder) -> bool:
    if (description := folder.path / EXPORTED_DESCRIPTION).exists():
        return AutoAgent.__name__.encode() in description.read_bytes()
    by_source = settings_by_source(folder)
    agents = [values.get("Experiment.agent_type") for values in by_source.values()]
    return f"recipe {AUTO}" in by_source or AutoAgent.__name__ in str(agents)


def _is_a_choice(key: str, value: object) -> bool:
    """Whether a probe could have chosen this. An env or a longer text could name code to run."""
    is_word = isinstance(value, str) and value.isidentifier()
    return key not in ENV_KEYS and (is_word or isinstance(value, int | float | type | None))


def _choices_for(plan: Experiment) -> tuple[list[Choice], bool]:
    """And whether they are new. A run is probed once: actors and later starts read them back."""
    earlier = _earlier_run(plan)
    saved = [
        Choice(source.removeprefix(PROBE), {k: from_json_value(v) for k, v in values.items()})
        for source, values in (settings_by_source(earlier) if earlier else {}).items()
        if source.startswith(PROBE) and source.removeprefix(PROBE) not in ADJUSTED
    ]
    if earlier is None or not saved:
        return choose(plan), True
    if not all(_is_a_choice(*item) for one in saved for item in one.settings.items()):
        raise FormatError(f"The record in {earlier.path} has a choice that no probe makes.")
    if plan.run_name is not None and earlier.path == plan.folder.path:
        return saved, False
    # Adopted weights need the network that they came from, but the env may be another.
    return [one for one in saved if _OF_ONE_ENV.isdisjoint(one.settings)], True
