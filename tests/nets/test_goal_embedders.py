import pytest
import torch

from amago_like.errors import ConfigError
from amago_like.nets.goal_embedders import FFGoalEmb, TokenGoalEmb


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("cls", [FFGoalEmb, TokenGoalEmb])
def test_each_timestep_is_embedded_alone(cls):
    embedder, goals = cls(3, 2, goal_emb_dim=5), torch.randint(9, (2, 4, 3, 2), dtype=torch.uint8)
    whole = embedder(goals)
    assert whole.shape == (2, 4, embedder.goal_emb_dim)
    torch.testing.assert_close(embedder(goals[1:, 3:]), whole[1:, 3:])
    with pytest.raises(ConfigError, match=r"built for \(B, L, 3, 2\)"):
        embedder(goals[:, :, :2])


@pytest.mark.parametrize("cls", [FFGoalEmb, TokenGoalEmb])
def test_a_zero_embedding_has_no_weights_to_go_untrained(cls):
    embedder = cls(3, 2, zero_embedding=True)
    assert torch.equal(embedder(torch.ones(2, 4, 3, 2)), torch.zeros(2, 4, 32))
    assert not list(embedder.parameters())


def test_tokens_are_clamped_to_inclusive_bounds_and_read_in_order():
    goals = torch.tensor([[-1, 3], [-9, 50], [-1, 2], [3, -1]]).view(1, 4, 2, 1)
    ends, beyond, inside, swapped = TokenGoalEmb(2, 1, min_token=-1, max_token=3)(goals)[0]
    torch.testing.assert_close(ends, beyond)
    assert not torch.allclose(ends, inside) and not torch.allclose(ends, swapped)
