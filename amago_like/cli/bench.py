"""Measure collecting, updating and loading, beside what this machine could do at best."""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from amago_like.cli.bench_cases import CASES, measure_case, measure_yardsticks, sheeprl_rate
from amago_like.errors import ConfigError
from amago_like.settings.checks import suggestion

__all__: list[str] = []


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"names, or their beginnings: {', '.join(CASES)}")
    add("--json", action="store_true", help="print one JSON object instead of a table")
    add("--bind", action="append", default=[], metavar="'A.b = v'", help="a setting for all cases")
    add("--sheeprl", metavar="PYTHON", help="a Python with SheepRL, to time beside Dreamer")


def _chosen(prefixes: list[str]) -> list[str]:
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in CASES):
            raise ConfigError(f"No case is called '{prefix}'.{suggestion(prefix, CASES)}")
    return [name for name in CASES if name.startswith(tuple(prefixes or [""]))]


def _use_start_method(method: str) -> None:
    multiprocessing.set_start_method(method, force=True)


def _in_new_process(function: Any, *arguments: Any) -> Any:
    """So that one case's peak memory and warm caches are not another's."""
    # Its own children are started as a script's would be, not spawned like itself.
    usual = multiprocessing.get_start_method()
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, _use_start_method, (usual,)) as pool:
        return pool.submit(function, *arguments).result()


def run(flags: argparse.Namespace) -> int:
    names, rows = _chosen(flags.cases), {}
    compared = [name for name in names if flags.sheeprl and CASES[name].dreamer]
    peer = {n: _in_new_process(sheeprl_rate, n, flags.sheeprl, flags.bind) for n in compared}
    yardsticks = _in_new_process(measure_yardsticks)
    if not flags.json:
        for name, value in yardsticks.items():
            print(f"{name:<32}{value:,.0f}" if isinstance(value, float) else f"{name:<32}{value}")
        print(f"\n{'case':<26}{'rate':>9} {'':<10}{'of limit':>9}{'peak MB':>9}{'growth MB':>11}")
    for name in names:
        rows[name] = row = _in_new_process(measure_case, name, yardsticks, flags.bind)
        if name in peer:
            row["sheeprl_rate"] = peer[name]
        if not flags.json:
            rate = f"{row['rate']:,.2f}" if row["rate"] < 100 else f"{row['rate']:,.0f}"
            print(
                f"{name:<26}{rate:>9} {row['unit']:<10}{row['share_of_limit']:>9.0%}"
                f"{row['peak_memory_mb']:>9,.0f}{row['memory_growth_mb']:>11,.0f}",
                flush=True,
            )
            if name in peer:
                print(f"{'  SheepRL':<26}{peer[name]:>9,.2f} {row['unit']}", flush=True)
    if flags.json:
        print(json.dumps({"yardsticks": yardsticks, "cases": rows}, indent=2))
    return 0
