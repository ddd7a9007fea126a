"""Measure the throughput of rollouts, updates and data loading, against this machine's limits."""

import argparse
import functools
import json
from typing import Any

from amago_like.bench.cases import CASES, cases_named
from amago_like.cli.arguments import add_bind
from amago_like.errors import ConfigError

_ROW = "{:<26}{:>9} {:<10}{:>9}{:>10}{:>9}{:>11}"
_EXAMPLES = """examples:
  amago-like bench
  amago-like bench --gpu
  amago-like bench recipe dreamer-cpu --json
  amago-like bench update-small --bind 'Speedups.compile = True'
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"names, or prefixes: {', '.join(CASES)}")
    add("--json", action="store_true", help="print one JSON object instead of a table")
    add("--gpu", action="store_true", help="check and time the code for GPUs, within ten minutes")
    add_bind(parser, "a setting for all cases")


def run(flags: argparse.Namespace) -> None:
    from amago_like.bench.gpu import check_gpu
    from amago_like.bench.measure import in_new_process, measure_case, measure_yardsticks

    if flags.gpu:
        if flags.cases or flags.json:
            raise ConfigError("--gpu has cases and a report of its own. Drop the other arguments.")
        return check_gpu(flags.bind, functools.partial(print, flush=True))
    names = cases_named(flags.cases)
    yardsticks = in_new_process(measure_yardsticks)
    if not flags.json:
        for name, value in yardsticks.items():
            print(f"{name:<32}{value:,.0f}" if isinstance(value, float) else f"{name:<32}{value}")
        print()
        print(_ROW.format("case", "rate", "", "of limit", "launches", "peak MB", "growth MB"))
    rows = {}
    for name in names:
        rows[name] = in_new_process(measure_case, name, yardsticks, flags.bind)
        if not flags.json:
            print(_describe(name, rows[name]), flush=True)
    if flags.json:
        print(json.dumps({"yardsticks": yardsticks, "cases": rows}, indent=2))


def _describe(name: str, row: dict[str, Any]) -> str:
    rate = f"{row['rate']:,.2f}" if row["rate"] < 100 else f"{row['rate']:,.0f}"
    launches = "" if row["launches"] is None else f"{row['launches']:,.0f}"
    memory = (f"{row[key]:,.0f}" for key in ("peak_memory_mb", "memory_growth_mb"))
    return _ROW.format(name, rate, row["unit"], f"{row['share_of_limit']:.0%}", launches, *memory)
