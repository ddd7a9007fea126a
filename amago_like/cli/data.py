"""Describe a buffer of trajectories, or copy it into another format."""

import argparse
import json
from typing import Any

from amago_like.cli.arguments import user_path
from amago_like.errors import ConfigError
from amago_like.report.text import figure, shortened

FORMATS = ("traj", "npz", "npz-compressed")
_MAX_LINES = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Example: amago-like data runs/pole --convert npz --out pole_npz"
    add = parser.add_argument
    add(
        "folder", type=user_path, metavar="DIR", help="a run, a buffer, or a folder of trajectories"
    )
    add("--json", action="store_true", help="print one JSON object instead of text")
    add("--convert", choices=FORMATS, help="copy the trajectories into this format")
    add("--out", type=user_path, metavar="DIR", help="a new folder, for the copy")


def run(flags: argparse.Namespace) -> None:
    from amago_like.engine.logging.reporting import print_line
    from amago_like.loading.importers.conversion import convert
    from amago_like.loading.importers.survey import Buffer, survey

    if (flags.convert is None) != (flags.out is None):
        raise ConfigError("--convert FORMAT and --out DIR go together. Give both, or neither.")
    buffer = Buffer.at(flags.folder)
    if flags.convert is not None:
        copied = convert(buffer, flags.convert, flags.out)
        if not flags.json:
            print_line(f"Copied {copied:,} trajectories to {flags.out} as '{flags.convert}'.\n")
        buffer = Buffer.at(flags.out)  # reading the copy back also checks it
    facts = survey(buffer)
    print_line(json.dumps(facts, indent=2) if flags.json else _describe(facts))


def _size(count: int) -> str:
    for size, unit in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count} bytes"


def _some(lines: list[str]) -> list[str]:
    more = len(lines) - _MAX_LINES
    return [*lines[:_MAX_LINES], f"and {more:,} more; --json lists all"] if more > 0 else lines


def _table(heading: str, parts: dict[str, Any]) -> list[str]:
    rows = [[heading, "trajectories", "steps", "mean length", "mean return"]]
    for name, part in parts.items():
        means = [figure(part[key]["mean"]) if part[key] else "-" for key in ("length", "return")]
        rows.append(
            [shortened(name, 40), f"{part['trajectories']:,}", f"{part['steps']:,}", *means]
        )
    width = max(len(row[0]) for row in rows)
    head, *body = (row[0].ljust(width) + "".join(f"{c:>14}" for c in row[1:]) for row in rows)
    return ["", head, *_some(body)]


def _describe(facts: dict[str, Any]) -> str:
    count, whole = facts["trajectories"], facts["whole_episodes"]
    cut = count - facts["terminated"] - facts["truncated"]
    fields = [
        ("Trajectories", f"{count:,}, of which {whole:,} are whole episodes"),
        (
            "Endings",
            f"{facts['terminated']:,} terminated, {facts['truncated']:,} truncated, "
            f"{cut:,} cut in mid-episode",
        ),
        ("Steps", f"{facts['steps']:,}"),
    ]
    spreads = {"Length": facts["length"], "Return": facts["return"]}
    if whole < count:  # the return of a piece of an episode says little
        spreads["Episode return"] = facts["episode_return"]
    for name, spread in spreads.items():
        if spread:
            fields.append((name, ", ".join(f"{key} {figure(v)}" for key, v in spread.items())))
    sizes = f"{_size(facts['bytes'])} on disk, {_size(facts['uncompressed_bytes'])} in memory"
    fields.append(("Files", f"{facts['files']:,} sound, {len(facts['bad_files']):,} bad; {sizes}"))
    for layout in facts["layouts"][:_MAX_LINES]:
        shown = (
            f"{shortened(n, 60)} {c['dtype']}{c['shape']}" for n, c in layout["columns"].items()
        )
        share = f" (in {layout['trajectories']:,})" if len(facts["layouts"]) > 1 else ""
        fields.append(("Columns", ", ".join(shown) + share))
    lines = [f"{name:<16}{text}" for name, text in fields]
    if len(facts["folders"]) > 1:
        lines += _table("Folder", facts["folders"])
    if facts["envs"]:
        lines += _table("Env", facts["envs"])
    if problems := [shortened(bad["problem"], 500) for bad in facts["bad_files"]]:
        lines += ["", "Bad files, which training skips:", *(f"  {p}" for p in _some(problems))]
    return "\n".join(lines)
