"""Score a saved policy, with a 95% confidence interval."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from amago_like.cli.arguments import add_bind, add_env_kwargs, add_import, add_saved_run

_EXAMPLES = """examples:
  amago-like evaluate runs/lake
  amago-like evaluate runs/lake --checkpoint best --episodes 500 --video lake.gif
  amago-like evaluate pole-policy --env CartPole-v1 --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    add_saved_run(parser)
    add = parser.add_argument
    add("--env", metavar="ID", help="an id, module:id or module:Class; default: the run's")
    add_env_kwargs(parser)
    add("--episodes", type=int, metavar="N", help="for each env; default: as at the run's end")
    add("--first-level", type=int, default=0, metavar="N", help="episode i is reset with seed N+i")
    add("--video", type=Path, metavar="FILE", help="record one more episode, as .gif or .mp4")
    add("--memory", type=int, metavar="K", help="let the policy see only K earlier steps")
    add("--attention", type=Path, metavar="FILE", help="draw one episode's attention by lag")
    add("--json", action="store_true", help="print one JSON object")
    add("--config", action="append", default=[], metavar="X", help="a gin file, or a shipped one")
    add_bind(parser)
    add_import(parser)


def run(flags: argparse.Namespace) -> None:
    from amago_like.engine.logging.reporting import print_line
    from amago_like.runs.evaluation import evaluate_run

    names = ["checkpoint", "env", "env_kwargs", "episodes", "first_level", "video"]
    names += ["memory", "attention", "config", "bind"]
    with redirect_stdout(sys.stderr):  # envs may print
        result = evaluate_run(flags.folder, **{name: getattr(flags, name) for name in names})
    print_line(json.dumps(result, indent=2) if flags.json else _describe(result))


def _describe(result: dict[str, Any]) -> str:
    from amago_like.engine.logging.reporting import describe_sample, describe_scores

    def line(name: str, own: dict[str, Any]) -> str:
        return f"{name}: {own['score']:.4g} ({describe_sample(own['interval'], own['episodes'])})"

    by_env = result["by_env"] if len(result["by_env"]) > 1 else {}
    lines = [describe_scores(result["metrics"]), *(line(*item) for item in by_env.items())]
    lines.append(f"Sampling of actions: {'on' if result['sampled_actions'] else 'off'}")
    if "memory" in result:
        lines.append(f"Memory: cut to {result['memory']} earlier steps")
    return "\n".join([*filter(None, lines), line(result["metric"], result)])
