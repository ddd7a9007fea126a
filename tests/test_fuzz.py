"""A short, seeded run of the fuzzer."""

import sys

import pytest

from tests.support import ROOT


@pytest.mark.extras
@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on memory")
def test_damaged_files_are_loaded_or_refused_in_one_line(launch):
    said = launch(ROOT / "benchmarks/fuzz.py", "--files", 150).finish()
    assert said.count("'loaded'") == 5 and said.count("'refused'") >= 4
