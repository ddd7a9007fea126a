import re
import resource
import shlex
import shutil
import sysconfig
from typing import get_args

import pytest

from amago_like import __version__
from amago_like.cli import build_parser, data
from amago_like.loading.replay.writer import Format
from tests.support import ROOT

MAIN = ("-c", "import sys; from amago_like.cli import main; sys.exit(main())")
MODULE = ("-m", "amago_like")
COMMANDS = ("train", "evaluate", "sweep", "report", "export", "import", "data", "bench")
SCRIPT = (shutil.which("amago-like", path=sysconfig.get_path("scripts")),)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        *(((*way, "--help"), "from logs, with a 95%") for way in (SCRIPT, MODULE, MAIN)),
        *(((*way, "--version"), __version__) for way in (SCRIPT, MODULE, MAIN)),
        *(((*SCRIPT, name, "--help"), f"usage: amago-like {name}") for name in COMMANDS),
        ((ROOT / "examples" / "train.py", "--help"), "popgym_repeat_previous"),
    ],
)
def test_help_answers_within_a_second_and_without_torch(launch, arguments, expected):
    """In processor time, which does not depend on what else the machine is doing."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    output = launch("-X", "importtime", *arguments).finish()
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines() if "|" in line}
    assert expected in output and "amago_like.cli" in imported and "torch" not in imported
    assert seconds < 1


@pytest.mark.parametrize("command", ["", "evaluate", "sweep", "report", "export", "bench"])
def test_the_help_has_examples_that_parse(command, capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args([*command.split(), "--help"])
    text = capsys.readouterr().out.partition("examples:")[2].replace("\\\n", "")
    examples = re.findall(r"^  amago-like (.*)", text, re.MULTILINE)
    assert len(examples) >= 2
    for example in examples:
        assert build_parser().parse_args(shlex.split(example)).command.startswith(command)


def test_the_help_lists_the_formats_that_can_be_written():
    assert get_args(Format) == data.FORMATS
