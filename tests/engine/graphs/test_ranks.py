"""Graphed updates on two real processes, on loopback."""

import pytest
import torch

from tests.engine.graphs import rank_script
from tests.support import same_weights, two_ranks

pytestmark = pytest.mark.simulated


def test_one_all_reduce_keeps_the_ranks_alike_and_does_what_ddp_does(launch, tmp_path):
    for child in [launch(rank_script.__file__, tmp_path, **names) for names in two_ranks()]:
        child.finish()
    first, second = (torch.load(tmp_path / str(rank) / "results.pt") for rank in range(2))
    for case in (*rank_script.CASES, "flat"):
        weights, collectives, replays, _ = first[case]
        assert same_weights(weights, second[case][0]) and replays >= 15
        assert collectives[3:] == 11 * [{"all_reduce": 1}]
    torch.testing.assert_close(first["flat"][0], first["ddp"][0], rtol=1e-3, atol=1e-4)
    assert first["flat"][3] == first["ddp"][3]
