"""Write a run's policy as two files that load_policy opens anywhere, or as an ONNX graph."""

import argparse

from amago_like.cli.arguments import add_import, add_saved_run, user_path

_EXAMPLES = """examples:
  amago-like export runs/lake lake-policy
  amago-like export runs/lake lake-onnx --checkpoint best --format onnx
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    add_saved_run(parser)
    parser.add_argument("out", type=user_path, metavar="DIR", help="a new or empty folder")
    formats = ["safetensors", "onnx"]
    parser.add_argument(
        "--format", choices=formats, default=formats[0], help="default: %(default)s"
    )
    add_import(parser)


def run(flags: argparse.Namespace) -> None:
    from amago_like.engine.logging.reporting import print_line
    from amago_like.policy import export_policy
    from amago_like.settings.config_files import load_config

    load_config(bindings=flags.bind)
    export_policy(flags.folder, flags.out, flags.checkpoint, flags.format)
    if flags.format == "onnx":
        print_line(f"Wrote {flags.out / 'policy.onnx'}. Each episode starts from a state of zeros.")
    else:
        print_line(f"Open it with amago_like.load_policy({str(flags.out)!r})")
