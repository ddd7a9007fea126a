"""Writes reference.md from the code: `make reference`."""

import importlib
import inspect
import pkgutil
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import amago_like
from amago_like.settings import gin_state

HEAD = """# Reference

Written from the code by `make reference`. The first part has every gin setting, with the class's
own default; configs change many. The library itself passes the sizes that have no default.
`Experiment` is under [Configuration](configuration.md#experiment). The second part has the public
Python names.
"""
INTERNAL = ("amago_like.settings", "amago_like.spaces")
# Arguments that the library fills in itself.
WIRING = {"self", "experiment", "params", "args", "kwargs", "settings", "parts"}
WIRING |= {"obs_space", "rl2_space", "action_space", "max_seq_len"}
WIRING |= {"tstep_encoder_type", "traj_encoder_type"}


def _default(parameter: inspect.Parameter) -> str:
    value = parameter.default
    if value is parameter.empty:
        return ""
    return f"`@{value.__name__}`" if hasattr(value, "__name__") else f"`{value!r}`"


def _meanings(doc: str) -> dict[str, str]:
    section = re.search(r"^Args:\n((?:    .*\n?)+)", doc, re.MULTILINE)
    entries = re.split(r"^    (?=\w)", section[1], flags=re.MULTILINE)[1:] if section else []
    pairs = (" ".join(entry.split()).partition(": ") for entry in entries)
    return {name: text for names, _, text in pairs for name in names.split(", ")}


def _describe(name: str, target: Any) -> list[str]:
    doc = inspect.cleandoc(target.__doc__ or "")
    summary, meanings = " ".join(doc.partition("\n\n")[0].split()), _meanings(doc)
    alike = defaultdict(list)  # settings that the docstring explains together share a row
    for key, parameter in gin_state.parameters_of(name).items():
        if key not in WIRING:
            alike[meanings.get(key) or (key,)].append(parameter)
    rows = [
        f"| {', '.join(f'`{one.name}`' for one in group)} | {', '.join(map(_default, group))} | "
        f"{meanings.get(group[0].name, '').replace('|', '/')} |"
        for group in alike.values()
    ]
    table = ["| Setting | Default | Meaning |", "|---|---|---|", *rows, ""] if rows else []
    lead = [summary, ""] if summary and not summary.startswith("Args:") else []
    return [f"### {name.rpartition('.')[2]}", "", *lead, *table]


def reference() -> str:
    by_module = defaultdict(list)
    for name, target in sorted(gin_state.registered().items()):
        if name.startswith("amago_like.") and target is not amago_like.Experiment:
            by_module[name.rpartition(".")[0]] += _describe(name, target)
    lines = [HEAD]
    for module, described in by_module.items():
        lines += [f"## {module}", "", *described]
    lines += ["## Public names", "", "| Module | Names |", "|---|---|"]
    found = pkgutil.walk_packages(amago_like.__path__, "amago_like.")
    for name in ["amago_like", *(one.name for one in found if one.ispkg)]:
        if name not in INTERNAL and (names := importlib.import_module(name).__all__):
            lines.append(f"| `{name}` | {', '.join(f'`{one}`' for one in names)} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(reference())
