"""What the commands that open a saved policy share."""

import argparse
from pathlib import Path

import gin

from amago_like.engine.run.folder import RunFolder
from amago_like.settings.config_files import load_saved_settings

__all__: list[str] = []


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="RUN", help="a run folder, or an export")
    parser.add_argument(
        "--checkpoint",
        type=lambda text: int(text) if text.isdecimal() else text,
        default="latest",
        metavar="WHICH",
        help="latest (the default), best, or an epoch",
    )


def open_run(flags: argparse.Namespace) -> tuple[Path, Path]:
    """Load the run's settings, and with them its imports. Returns its description and weights."""
    folder = RunFolder(flags.folder.expanduser())
    files = folder.policy_files(flags.checkpoint)
    gin.clear_config()
    if folder.settings.exists():
        load_saved_settings(folder.settings)
    return files
