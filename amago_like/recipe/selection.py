"""Which recipe a command starts from, and where the choices of `auto` come from."""

import functools
import textwrap
from collections.abc import Mapping, Sequence

import gin

from amago_like.agent.auto import AutoAgent
from amago_like.agent.blueprint import from_json_value
from amago_like.engine.checkpoints.saved_settings import settings_by_source
from amago_like.engine.logging.reporting import Console
from amago_like.engine.run.folder import EXPORTED_DESCRIPTION, RunFolder
from amago_like.experiment import Experiment
from amago_like.files import PathLike
from amago_like.recipe.choices import ADJUSTED, Choice, adjust, choose, is_set_on_agent
from amago_like.settings import gin_state
from amago_like.settings.config_files import PROBE, resolve_settings, suggest_settings

__all__: list[str] = []

AUTO, POPGYM = "auto", "popgym"
_ADD_ONS = {"gpu"}  # shipped configs that go with any recipe
# What `AutoAgent` has no use for. Someone who sets one of them wants `Agent`.
_OF_AGENT_ALONE = (
    *("fake_filter", "critic_type", "actor_type", "num_critics_td", "n_step"),
    *("use_target_actor", "pass_obs_keys_to_actor"),
)


def resolve_with_recipe(
    configs: Sequence[PathLike], flags: Mapping[str, object], bindings: Sequence[str]
) -> None:
    """Make these gin's only bindings, on top of the recipe that they call for."""
    own = [name for name in configs if name != AUTO]
    resolve = functools.partial(resolve_settings, configs=own, flags=flags, bindings=bindings)
    gin.clear_config()
    shipped = resolve()
    recipe, remark = (AUTO, "") if AUTO in (*configs, *shipped) else _recipe_for(shipped)
    gin.clear_config()
    resolve(recipe=recipe)
    if recipe == POPGYM and not remark:
        return
    with _plan() as plan:
        console = Console(plan.verbose and plan.ranks.is_main)
        if recipe == POPGYM:
            return console.say(f"Starting from the recipe {POPGYM}, since {remark}.")
        plan.check_options()
        choices, are_new = plan.ranks.on_main(lambda: _choices_for(plan))
        choices += adjust(plan)
    for reason, settings in choices:
        if (free := suggest_settings(settings, reason)) and are_new:
            shown = [f"{key}={getattr(value, '__name__', value)}" for key, value in free.items()]
            lines = textwrap.indent(textwrap.fill(", ".join(shown), 96), "    ")
            console.say(f"Probe: {reason}.\n{lines}")


def _plan() -> Experiment:
    """One that is never started, so the user's callbacks and datasets are not built for it."""
    bindings = gin_state.current_bindings()
    for name in ("callbacks", "dataset", "val_dataset"):
        bindings.get(("", gin_state.gin_name(Experiment)), {}).pop(name, None)
    with gin_state.only(bindings):
        return Experiment()


def _recipe_for(shipped: set[str]) -> tuple[str, str]:
    """With only the user's settings bound. A remark says why, where it would not be expected."""
    if (agent := _bound("agent_type")) is not None:
        is_auto = isinstance(agent, type) and issubclass(agent, AutoAgent)
        return AUTO if is_auto else POPGYM, ""
    if shipped - _ADD_ONS:
        return POPGYM, ""
    for name in _OF_AGENT_ALONE:
        if is_set_on_agent(name):
            return POPGYM, f"Agent.{name} is set, which the agent of {AUTO} does not use"
    with _plan() as plan:
        earlier = _earlier_run(plan) or _earlier_seed(plan)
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


def _earlier_seed(plan: Experiment) -> RunFolder | None:
    """The seeds of one `--seeds` are averaged, so those not yet begun follow the others."""
    if not (plan.resume and plan.run_name and plan.run_name.startswith("seed-")):
        return None
    siblings = map(RunFolder, sorted(plan.folder.path.parent.glob("seed-*")))
    return next((one for one in siblings if one.holds_a_run()), None)


def _used_auto(folder: RunFolder) -> bool:
    if (description := folder.path / EXPORTED_DESCRIPTION).exists():
        return AutoAgent.__name__.encode() in description.read_bytes()
    by_source = settings_by_source(folder)
    agents = [values.get("Experiment.agent_type") for values in by_source.values()]
    return f"recipe {AUTO}" in by_source or AutoAgent.__name__ in str(agents)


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
    if plan.run_name is not None and earlier.path == plan.folder.path:
        return saved, False
    # Adopted weights need the network that they came from, but the env may be another.
    return [one for one in saved if "AutoAgent.horizon" not in one.settings], True
