"""The predictor and the decoder. Shapes: T frames, P patches, C channels, A action dimensions."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amago_like.nets.layers.blocks import Block
from amago_like.settings import Fraction, Positive, Size, configurable


@configurable("methods.video")
class FramePredictor(nn.Module):
    """A ViT with block-causal attention: a patch attends to its own frame and earlier ones.

    Args:
        num_hist, patches, channels, action_size: The sizes T, P, C and A. The agent passes them.
        d_model, n_layers, n_heads: Width, depth and attention heads of the Transformer.
        d_head: Width of each attention head. The default is `d_model` over `n_heads`.
        d_ff: Hidden width of the feed-forward layers.
        dropout: Dropout rate in the Transformer blocks.
        residual: Predict the change in features, with a zero-initialised head.
        proprio_size: D further channels, the same in every patch. The agent passes it.
    """

    def __init__(
        self,
        num_hist: int,
        patches: int,
        channels: int,
        action_size: int,
        d_model: Size = 128,
        n_layers: Size = 3,
        n_heads: Size = 4,
        d_head: Size | None = None,
        d_ff: Size = 256,
        dropout: Fraction = 0.0,
        residual: bool = True,
        proprio_size: int = 0,
    ) -> None:
        super().__init__()
        self.num_hist, self.residual = num_hist, residual
        self.from_features = nn.Linear(channels, d_model)
        self.from_actions = nn.Linear(action_size, d_model)
        self.places = nn.Parameter(0.5 * torch.randn(num_hist, patches, d_model))
        self.blocks = nn.ModuleList(
            Block(d_model, n_heads, d_ff, d_head, dropout) for _ in range(n_layers)
        )
        self.norm, self.head = nn.LayerNorm(d_model), nn.Linear(d_model, channels)
        self.channels, self.heads = channels, [self.head]
        if proprio_size:
            self.from_proprio = nn.Linear(proprio_size, d_model)
            self.proprio_head = nn.Linear(d_model, proprio_size)
            self.heads.append(self.proprio_head)
        if residual:
            for parameter in nn.ModuleList(self.heads).parameters():
                nn.init.zeros_(parameter)

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        """Predict each next frame from (B, T, P, C+D) frames and the (B, T, A) actions at them."""
        _, frames, patches, width = features.shape
        shared = self.from_actions(actions)
        has_proprio = width > self.channels
        if has_proprio:
            shared = shared + self.from_proprio(features[:, :, 0, self.channels :])
        x = self.from_features(features[..., : self.channels]) + shared[:, :, None]
        x = (x + self.places[:frames]).flatten(1, 2)
        may_attend = None
        if frames > 1:
            times = torch.arange(frames * patches, device=x.device) // patches
            may_attend = times[:, None] >= times
        for block in self.blocks:
            x = block(x, may_attend)
        x = self.norm(x).unflatten(1, (frames, patches))
        output = self.head(x)
        if has_proprio:
            proprio = self.proprio_head(x.mean(2, keepdim=True))
            output = torch.cat([output, proprio.expand(-1, -1, patches, -1)], -1)
        return features + output if self.residual else output.float()

    def rollout(self, seen: Tensor, actions: Tensor) -> Tensor:
        """Predict (B, K, P, C) frames, one by one, from n real ones and (B, n-1+K, A) actions."""
        frames = list(seen.unbind(1))
        for now in range(len(frames), actions.shape[1] + 1):
            start = max(0, now - self.num_hist)
            frames.append(self(torch.stack(frames[start:], 1), actions[:, start:now])[:, -1])
        return torch.stack(frames[seen.shape[1] :], 1)


@configurable("methods.video")
class FrameDecoder(nn.Module):
    """Decodes features into pixels. It serves only to visualise predictions.

    Args:
        grid, channels, side: The encoder's `grid`, `width` and `side`. The agent passes them.
        width: Hidden channels of the decoder.
        learning_rate: Step size of the decoder's own Adam optimizer.
    """

    def __init__(
        self, grid: int, channels: int, side: int, width: Size = 64, learning_rate: Positive = 2e-3
    ) -> None:
        super().__init__()
        self.grid, self.cell, self.learning_rate = grid, side // grid, learning_rate
        self.from_features = nn.Linear(channels, width)
        self.places = nn.Parameter(torch.zeros(grid**2, width))
        self.neighbours = nn.Conv2d(width, width, 3, padding=1)
        self.to_pixels = nn.Linear(width, 3 * self.cell**2, bias=False)
        self.background = nn.Parameter(torch.zeros(side, side, 3))

    def forward(self, features: Tensor) -> Tensor:
        """Decode (n, P, C) features as (n, side, side, 3) pixels, from about 0 to 1."""
        x = F.gelu(self.from_features(features) + self.places).mT.unflatten(2, (self.grid, -1))
        cells = self.to_pixels((x + F.gelu(self.neighbours(x))).permute(0, 2, 3, 1))
        pixels = cells.unflatten(3, (self.cell, self.cell, 3)).transpose(2, 3)
        return 0.1 * pixels.reshape(-1, *self.background.shape) + self.background
