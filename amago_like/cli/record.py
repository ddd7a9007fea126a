"""Play a policy, and write its episodes as data that `train --data` learns from."""

import argparse
import shlex

from amago_like.cli.arguments import ENV_FLAGS, add_policy_and_env, user_path

_EXAMPLES = """examples:
  amago-like record plant:rule --env plant:Press --episodes 1000 --noise 0.2 --out logs
  amago-like record runs/pole --episodes 50 --out demonstrations
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    add_policy_and_env(parser)
    add = parser.add_argument
    add("--out", type=user_path, required=True, metavar="DIR", help="a new or empty folder")
    add("--episodes", type=int, default=100, metavar="N", help="for each env; default: 100")
    add("--noise", type=float, default=0.0, metavar="P", help="the share of random actions")
    add("--action-labels", nargs="+", metavar="WORD", help="names of the actions, in their order")
    add("--seed", type=int, default=0, metavar="N", help="another seed gives other episodes")


def run(flags: argparse.Namespace) -> None:
    from amago_like.engine.logging.reporting import print_line
    from amago_like.runs.recording import record_policy

    names = [
        "policy",
        "out",
        "checkpoint",
        "episodes",
        "noise",
        "seed",
        "action_labels",
        *ENV_FLAGS,
    ]
    mean = record_policy(**{name: getattr(flags, name) for name in names})
    print_line(f"Mean return: {mean:.4g}")
    print_line(f"To learn from it: amago-like train --data {shlex.quote(str(flags.out))}")
