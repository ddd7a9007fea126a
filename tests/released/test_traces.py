"""Each method computes the losses that it did in the first release. See traces.py."""

import hashlib
import json
from pathlib import Path

import pytest

from tests.released import traces

FILE = Path(__file__).parent / "b911b09" / "traces.json"
TRACES = json.loads(FILE.read_text())


def test_the_traces_were_not_written_again():
    assert hashlib.sha256(FILE.read_bytes()).hexdigest()[:16] == "3ba591f339d17ece"


@pytest.mark.parametrize("case", TRACES["traces"])
def test_a_seeded_run_has_the_losses_of_the_release(case):
    """Other processors round otherwise, but by far less than the tolerance."""
    if traces.random_draws() != pytest.approx(TRACES["random draws"], abs=1e-3):
        pytest.skip("this build of torch draws other random numbers")
    found = traces.trace(case)
    for key, expected in TRACES["traces"][case].items():
        assert found[key] == pytest.approx(expected, rel=1e-3, abs=1e-4), key
