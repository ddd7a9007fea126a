"""Measure the throughput of rollouts, updates and data loading, against this machine's limits."""

import argparse
import json

from amago_like.bench.cases import CASES, cases_named
from amago_like.cli.arguments import add_bind

__all__: list[str] = []


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"names, or prefixes: {', '.join(CASES)}")
    add("--json", action="store_true", help="print one JSON object instead of a table")
    add_bind(parser, "a setting for all cases")
    add("--sheeprl", metavar="PYTHON", help="a Python with SheepRL, to time beside Dreamer")


def run(flags: argparse.Namespace) -> None:
    from amago_like.bench.measure import (
        in_new_process,
        measure_case,
        measure_yardsticks,
        sheeprl_rate,
    )

    names, rows = cases_named(flags.cases), {}
    compared = [name for name in names if flags.sheeprl and CASES[name].dreamer]
    peer = {n: in_new_process(sheeprl_rate, n, flags.sheeprl, flags.bind) for n in compared}
    yardsticks = in_new_process(measure_yardsticks)
    if not flags.json:
        for name, value in yardsticks.items():
            print(f"{name:<32}{value:,.0f}" if isinstance(value, float) else f"{name:<32}{value}")
        print(
            f"\n{'case':<26}{'rate':>9} {'':<10}{'of limit':>9}{'launches':>10}"
            f"{'peak MB':>9}{'growth MB':>11}"
        )
    for name in names:
        rows[name] = row = in_new_process(measure_case, name, yardsticks, flags.bind)
        if name in peer:
            row["sheeprl_rate"] = peer[name]
        if not flags.json:
            rate = f"{row['rate']:,.2f}" if row["rate"] < 100 else f"{row['rate']:,.0f}"
            launches = "" if row["launches"] is None else f"{row['launches']:,.0f}"
            print(
                f"{name:<26}{rate:>9} {row['unit']:<10}{row['share_of_limit']:>9.0%}"
                f"{launches:>10}{row['peak_memory_mb']:>9,.0f}{row['memory_growth_mb']:>11,.0f}",
                flush=True,
            )
            if name in peer:
                print(f"{'  SheepRL':<26}{peer[name]:>9,.2f} {row['unit']}", flush=True)
    if flags.json:
        print(json.dumps({"yardsticks": yardsticks, "cases": rows}, indent=2))
