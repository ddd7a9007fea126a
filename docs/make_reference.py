"""Writes reference.md from the code: `make reference`."""

import ast
import importlib
import inspect
import itertools
import pkgutil
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import amago_like
from amago_like.settings import gin_state
from amago_like.settings.config_files import load_config

RECIPE = "auto"
HEAD = f"""# Reference

Written from the code by `make reference`. The first part has every gin setting, and the second
the public Python names.

"Default" is the class's own. "Recipe" is the value in the default recipe, `{RECIPE}`, which
`amago-like train` starts from; it is blank where the recipe leaves the default. An inherited
setting follows the parent class's, recipe included, unless the class says otherwise. Arguments that
the library passes itself, such as spaces and input sizes, are not listed.
"""
INTERNAL = ("amago_like.settings", "amago_like.spaces")
# The library passes these itself. An argument of such a name that has a default is a setting.
WIRING = {
    # The objects that a component works on
    *("experiment", "env", "amago_env", "makers", "seed", "params", "lr", "adv"),
    # Spaces and shapes
    *("obs_space", "rl2_space", "action_space", "space", "discrete", "img_shape", "channels_first"),
    *("dim", "d_in", "d_out", "d_model", "d_action", "state_dim", "action_dim", "tstep_dim"),
    *("goal_length", "goal_dim", "heads", "head_width", "action_width", "action_size"),
    *("patches", "channels", "grid", "side"),
    # Settings of the component's owner, which hands them down
    *("tstep_encoder_type", "traj_encoder_type", "max_seq_len", "gammas", "activation"),
    *("causal", "dropout", "size", "two_hot", "num_hist"),
}
Configurable = Callable[..., Any]


def configurables() -> dict[str, Configurable]:
    found = sorted(gin_state.registered().items())
    return {name: one for name, one in found if one.__module__.startswith("amago_like.")}


def settings_of(target: Configurable) -> list[inspect.Parameter]:
    return [
        one
        for one in inspect.signature(target).parameters.values()
        if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
        and not (one.name in WIRING and one.default is one.empty)
    ]


def lineage(target: Configurable) -> list[Configurable]:
    """The target, and then each class whose docstring it inherits meanings from."""
    if not isinstance(target, type):
        return [target]
    ours = [cls for cls in target.__mro__ if cls.__module__.startswith("amago_like.")]
    lender = getattr(target.__init__, "settings_of", None)
    return ours + (lineage(lender) if lender else [])


def own_meanings(target: Configurable) -> dict[str, str]:
    """From the docstring's `Args:` section, and the string under each field of a dataclass."""
    section = re.search(r"^Args:\n((?:    .*\n?)+)", _docstring(target), re.MULTILINE)
    entries = re.split(r"^    (?=[\w*])", section[1], flags=re.MULTILINE)[1:] if section else []
    pairs = (" ".join(entry.split()).partition(": ") for entry in entries)
    found = {name.lstrip("*"): text for names, _, text in pairs for name in names.split(", ")}
    body = ast.parse(inspect.getsource(target)).body[0].body if is_dataclass(target) else []
    for pair in itertools.pairwise(body):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = " ".join(text.split())
    return found


def meanings(target: Configurable) -> dict[str, str]:
    return {k: text for one in reversed(lineage(target)) for k, text in own_meanings(one).items()}


def _docstring(target: Configurable) -> str:
    return inspect.cleandoc(target.__doc__ or "")


def _shown(value: object) -> str:
    words = {"<as in the parent class>": "inherited", "<factory>": "see meaning"}
    if value is inspect.Parameter.empty:
        return "required"
    if repr(value) in words:
        return words[repr(value)]
    return f"`@{value.__name__}`" if hasattr(value, "__name__") else f"`{value!r}`"


def _describe(name: str, target: Configurable, recipe: dict[str, object]) -> list[str]:
    summary, explained = " ".join(_docstring(target).partition("\n\n")[0].split()), meanings(target)
    alike = defaultdict(list)  # settings that the docstring explains together share a row
    for setting in settings_of(target):
        alike[explained.get(setting.name) or (setting.name,)].append(setting)
    rows = []
    for group in alike.values():
        in_recipe = any(one.name in recipe for one in group)
        cells = (
            (f"`{one.name}`" for one in group),
            (_shown(one.default) for one in group),
            (_shown(recipe.get(one.name, one.default)) for one in group if in_recipe),
            [explained.get(group[0].name, "").replace("|", "\\|")],
        )
        rows.append(f"| {' | '.join(map(', '.join, cells))} |")
    head = ["| Setting | Default | Recipe | Meaning |", "|---|---|---|---|"]
    lead = [summary, ""] if summary and not summary.startswith("Args:") else []
    return [f"### {name.rpartition('.')[2]}", "", *lead, *([*head, *rows, ""] if rows else [])]


def reference() -> str:
    with gin_state.only({}):
        load_config(RECIPE)
        recipe = gin_state.current_bindings()
    by_module = defaultdict(list)
    for name, target in configurables().items():
        by_module[name.rpartition(".")[0]] += _describe(name, target, recipe.get(("", name), {}))
    lines = [HEAD]
    for module, described in by_module.items():
        lines += [f"## {module}", "", *described]
    lines += ["## Public names", "", "| Module | Names |", "|---|---|"]
    found = pkgutil.walk_packages(amago_like.__path__, "amago_like.")
    for name in ["amago_like", *(one.name for one in found if one.ispkg)]:
        if name not in INTERNAL and (
            names := getattr(importlib.import_module(name), "__all__", ())
        ):
            lines.append(f"| `{name}` | {', '.join(f'`{one}`' for one in names)} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(reference())
