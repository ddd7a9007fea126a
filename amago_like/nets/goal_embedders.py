"""Goals and instructions, (B, L, `goal_length`, `goal_dim`), as (B, L, `goal_emb_dim`)."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from amago_like.errors import ConfigError
from amago_like.settings import Size, configurable

__all__ = ["FFGoalEmb", "GoalEmbedding", "TokenGoalEmb"]


class GoalEmbedding(nn.Module, ABC):
    """Subclasses supply `inner_forward`.

    Args:
        goal_length, goal_dim: Goals in each timestep's sequence, and numbers in each goal.
        goal_emb_dim: Width of the output embedding.
        zero_embedding: Ablate goal conditioning: the output is zeros, and there are no weights.
    """

    def __init__(
        self, goal_length: int, goal_dim: int, goal_emb_dim: int, zero_embedding: bool = False
    ) -> None:
        super().__init__()
        self.goal_length, self.goal_dim = goal_length, goal_dim
        self.goal_emb_dim, self.zero_embedding = goal_emb_dim, zero_embedding

    @abstractmethod
    def inner_forward(self, goals: Tensor) -> Tensor:
        """(N, `goal_length` * `goal_dim`) to (N, `goal_emb_dim`)."""

    def forward(self, goal_seq: Tensor) -> Tensor:
        if goal_seq.shape[2:].numel() != self.goal_length * self.goal_dim:
            raise ConfigError(
                f"{type(self).__name__} was built for (B, L, {self.goal_length}, {self.goal_dim}) "
                f"goals, but was given {tuple(goal_seq.shape)}."
            )
        rows, width = goal_seq.shape[:2]
        if self.zero_embedding:
            return torch.zeros(rows, width, self.goal_emb_dim, device=goal_seq.device)
        return self.inner_forward(goal_seq.reshape(rows * width, -1)).unflatten(0, (rows, width))


@configurable("nets.goal_embedders")
class FFGoalEmb(GoalEmbedding):
    """An MLP, for goals that are numbers, such as coordinates."""

    def __init__(
        self,
        goal_length: Size,
        goal_dim: Size,
        goal_emb_dim: Size = 32,
        zero_embedding: bool = False,
    ) -> None:
        super().__init__(goal_length, goal_dim, goal_emb_dim, zero_embedding)
        if not zero_embedding:
            self.layers = nn.Sequential(
                nn.Linear(goal_length * goal_dim, 2 * goal_dim),
                nn.LeakyReLU(),
                nn.Linear(2 * goal_dim, goal_emb_dim),
                nn.LayerNorm(goal_emb_dim),
            )

    def inner_forward(self, goals: Tensor) -> Tensor:
        return self.layers(goals.float())


@configurable("nets.goal_embedders")
class TokenGoalEmb(GoalEmbedding):
    """An RNN over token embeddings, for goals that are instructions.

    Args:
        min_token, max_token: The vocabulary's range of ids, inclusive. Others are clamped to it.
        embedding_dim: Width of each token's embedding.
        hidden_size: Width of the RNN's hidden state.
    """

    def __init__(
        self,
        goal_length: Size,
        goal_dim: Size,
        min_token: int = -128,
        max_token: int = 128,
        goal_emb_dim: Size = 32,
        embedding_dim: Size = 16,
        hidden_size: Size = 64,
        zero_embedding: bool = False,
    ) -> None:
        super().__init__(goal_length, goal_dim, goal_emb_dim, zero_embedding)
        if max_token < min_token:
            raise ConfigError(
                f"TokenGoalEmb.max_token ({max_token}) is below min_token ({min_token})."
            )
        self.min_token, self.max_token = min_token, max_token
        if not zero_embedding:
            self.embedding = nn.Embedding(max_token - min_token + 1, embedding_dim)
            self.rnn = nn.RNN(embedding_dim, hidden_size, batch_first=True)
            self.output = nn.Linear(hidden_size, goal_emb_dim)
            self.norm = nn.LayerNorm(goal_emb_dim)

    def inner_forward(self, goals: Tensor) -> Tensor:
        tokens = goals.long().clamp(self.min_token, self.max_token) - self.min_token
        _, last_state = self.rnn(self.embedding(tokens))
        return self.norm(self.output(last_state[0]))
