"""Score a policy in an env or from logs, with a 95% confidence interval."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from amago_like.cli.arguments import ENV_FLAGS, add_policy_and_env, user_path

_EXAMPLES = """examples:
  amago-like evaluate runs/lake
  amago-like evaluate runs/lake --checkpoint best --episodes 500 --video lake.gif
  amago-like evaluate pole-policy --env CartPole-v1 --json
  amago-like evaluate runs/press --against plant:rule
  amago-like evaluate plant:new_rule --data logs
  amago-like evaluate runs/tictactoe --opponent runs/other
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    add_policy_and_env(parser)
    add = parser.add_argument
    add("--against", metavar="POLICY", help="play this on the same levels, and compare the two")
    add("--data", type=user_path, metavar="DIR", help="estimate the score from logs, and play none")
    add("--episodes", type=int, metavar="N", help="for each env; default: as at the run's end")
    add("--first-level", type=int, default=0, metavar="N", help="episode i is reset with seed N+i")
    add("--video", type=Path, metavar="FILE", help="record one more episode, as .gif or .mp4")
    add("--memory", type=int, metavar="K", help="let the policy see only K earlier steps")
    add("--attention", type=Path, metavar="FILE", help="draw one episode's attention by lag")
    add("--json", action="store_true", help="print one JSON object")


def run(flags: argparse.Namespace) -> None:
    from amago_like.engine.logging.reporting import describe_estimate, print_line
    from amago_like.runs.evaluation import evaluate_policy

    names = ["policy", "checkpoint", "against", "data", "episodes", "first_level", "video"]
    names += ["memory", "attention", *ENV_FLAGS]
    with redirect_stdout(sys.stderr):  # envs may print
        result = evaluate_policy(**{name: getattr(flags, name) for name in names})
    describe = _describe if flags.data is None else describe_estimate
    print_line(json.dumps(result, indent=2) if flags.json else describe(result))


def _describe(result: dict[str, Any]) -> str:
    from amago_like.engine.logging.reporting import describe_sample, describe_scores

    def line(name: str, own: dict[str, Any]) -> str:
        return f"{name}: {own['score']:.4g} ({describe_sample(own['interval'], own['episodes'])})"

    by_env = result["by_env"] if len(result["by_env"]) > 1 else {}
    lines = [describe_scores(result["metrics"]), *(line(*item) for item in by_env.items())]
    lines.append(f"Sampling of actions: {'on' if result['sampled_actions'] else 'off'}")
    if "memory" in result:
        lines.append(f"Memory: cut to {result['memory']} earlier steps")
    if "wins" in result:
        lines.append("Wins {wins:.1%}, draws {draws:.1%}, losses {losses:.1%}".format(**result))
    lines.append(line(result["metric"], result))
    if "against" in result:
        paired = {"score": result["difference"], "interval": result["difference_interval"]}
        lines.append(line("The other policy", result["against"]))
        lines.append(line("Difference on the same levels", result | paired))
    return "\n".join(filter(None, lines))
