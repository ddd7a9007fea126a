"""A check that a trajectory encoder behaves as training and acting assume."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from amago_like.contract import State
from amago_like.errors import ConfigError
from amago_like.nets.layers.packing import MAGIC_PAD_VAL, Packing
from amago_like.nets.traj_encoders.base import TrajEncoder
from amago_like.settings import Size
from amago_like.settings.checks import checked

__all__ = ["check_traj_encoder"]

_ROWS = 3


def check_traj_encoder(
    encoder_or_class: TrajEncoder | Callable[..., TrajEncoder],
    tstep_dim: int = 16,
    max_seq_len: int = 12,
    device: torch.device | str | None = None,
    tolerance: float = 1e-4,
    seed: int = 0,
    **settings: Any,
) -> None:
    """Raise an AssertionError that says what is wrong with an encoder, if anything is.

    Args:
        encoder_or_class: An instance keeps its own sizes, and is left unchanged. A class is built
            with `tstep_dim`, `max_seq_len` and `settings`.
        device: By default, where the encoder's weights are.
        tolerance: For outputs that should be equal, both absolute and relative.
    """
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        if isinstance(encoder_or_class, torch.nn.Module):
            if settings:
                raise ConfigError(f"{list(settings)} cannot be set on an encoder that is built.")
            encoder = encoder_or_class
        else:
            encoder = encoder_or_class(
                tstep_dim=checked("tstep_dim", tstep_dim, Size),
                max_seq_len=checked("max_seq_len", max_seq_len, Size),
                **settings,
            )
        if not isinstance(encoder, TrajEncoder):
            raise AssertionError(f"{type(encoder).__name__} is not a subclass of TrajEncoder.")
        device = device or next((p.device for p in encoder.parameters()), "cpu")
        trial = _Trial(encoder, torch.device(device), tolerance, seed)
        for name, check in (
            ("max_seq_len + 1 tokens", trial.full_window),
            ("causality", trial.causality),
            ("independent rows", trial.independent_rows),
            ("padding", trial.padding),
            ("stepping", trial.stepping),
            ("resets", trial.resets),
            ("past the context", trial.past_the_context),
        ):
            try:
                check()
            except Exception as error:
                what = str(error) if isinstance(error, _BrokenError) else f"it raised {error!r}"
                message = f"{type(encoder).__name__} fails the check '{name}': {what}"
                raise AssertionError(message) from error


class _BrokenError(Exception):
    """Holds the words for what the encoder did wrong."""


class _Trial:
    def __init__(
        self, encoder: TrajEncoder, device: torch.device, tolerance: float, seed: int
    ) -> None:
        self.encoder, self.device, self.tolerance, self.seed = encoder, device, tolerance, seed
        self.context = encoder.max_seq_len
        self.seq = self._noise(self.context + 1)
        self.times = torch.arange(self.context + 1, device=device).repeat(_ROWS, 1)[..., None]

    def full_window(self) -> None:
        seq = self.seq.clone().requires_grad_()
        output, _ = self._call(self._copy(training=True), seq, self.times)
        if not output.requires_grad:
            raise _BrokenError("its output carries no gradient.")
        output.backward(torch.randn_like(output))
        if seq.grad is None or not seq.grad.any() or not seq.grad.isfinite().all():
            raise _BrokenError("no finite gradient reaches its input, and so the timestep encoder.")

    def causality(self) -> None:
        for training in (False, True):
            before = self._whole(self.seq, training)
            for cut in {1, self.context // 2 + 1, self.context}:
                changed = self.seq.clone()
                changed[:, cut:] = self._noise(self.context + 1 - cut)
                mode = "training" if training else "eval"
                problem = f"in {mode} mode, outputs change with later tokens (from {cut} on)"
                self._same(self._whole(changed, training)[:, :cut], before[:, :cut], problem)

    def independent_rows(self) -> None:
        changed = torch.cat([self.seq[:1], self._noise(self.context + 1)[1:]])
        problem = "a row's outputs change with the other rows of the batch"
        self._same(self._whole(changed)[:1], self._whole(self.seq)[:1], problem)

    @torch.no_grad()
    def padding(self) -> None:
        lengths = np.array([self.context // 2 + 1, self.context + 1, 1])
        packing = Packing(lengths, self.context + 1, self.device)
        seq, times = self.seq.clone(), self.times.clone()
        for row, length in enumerate(lengths):
            seq[row, length:], times[row, length:] = MAGIC_PAD_VAL, int(MAGIC_PAD_VAL)
        padded, _ = self._call(self._copy(), seq, times)
        packed = self._copy().forward_packed(packing.pack(seq), packing.pack(times)[:, 0], packing)
        for row, length in enumerate(lengths):
            alone = self._whole(seq[row, None, :length])
            for how, output in (("forward", padded), ("forward_packed", packing.unpack(packed))):
                problem = f"in {how}, a padded row's outputs differ from those of the row alone"
                self._same(output[row, None, :length], alone, problem)

    def stepping(self) -> None:
        seq = self.seq[:, : self.context]
        stepped = self._step(seq, np.zeros(seq.shape[:2], bool))
        self._same(stepped, self._whole(seq), "one token at a time differs from the whole pass")

    def resets(self) -> None:
        # One env goes on, one ends early and then twice in a row, one ends with a full memory.
        middle, steps = self.context // 2, 2 * self.context
        dones = np.zeros((_ROWS, steps), bool)
        dones[1, [0, middle, min(middle + 1, steps - 1)]] = True
        dones[2, self.context - 1] = True
        seq = self._noise(steps)
        stepped = self._step(seq, dones)
        for env in range(_ROWS):
            starts = [0, *(np.flatnonzero(dones[env, :-1]) + 1)]
            for start, stop in zip(starts, [*starts[1:], steps], strict=True):
                episode = (env, None, slice(start, min(stop, start + self.context)))
                problem = (
                    "an env's outputs after its reset differ from those of an empty memory"
                    if start
                    else "resetting one env changes the outputs of another"
                )
                self._same(stepped[episode], self._whole(seq[episode]), problem)

    def past_the_context(self) -> None:
        seq = self._noise(3 * self.context + 2)
        self._step(seq, np.zeros(seq.shape[:2], bool))

    def _noise(self, length: int) -> Tensor:
        return torch.randn(_ROWS, length, self.encoder.tstep_dim, device=self.device)

    def _copy(self, training: bool = False) -> TrajEncoder:
        """A training pass may move running statistics, so each pass gets its own encoder."""
        return copy.deepcopy(self.encoder).to(self.device).train(training)

    @torch.no_grad()
    def _whole(self, seq: Tensor, training: bool = False) -> Tensor:
        times = self.times[: len(seq), : seq.shape[1]]
        with torch.random.fork_rng():
            torch.manual_seed(self.seed)  # the same dropout masks in every pass
            return self._call(self._copy(training), seq.clone(), times)[0]

    @torch.no_grad()
    def _step(self, seq: Tensor, dones: np.ndarray) -> Tensor:
        """`dones` (B, L) marks the last token of each episode."""
        encoder, outputs = self._copy(), []
        state = encoder.init_hidden_state(_ROWS, self.device)
        times = np.zeros(_ROWS, np.int64)
        for token, done in zip(seq.split(1, dim=1), dones.T, strict=True):
            # A table of positions is only known to reach as far as a training window does.
            time_idxs = torch.tensor(times.clip(max=self.context), device=self.device)
            output, state = self._call(encoder, token.clone(), time_idxs.view(-1, 1, 1), state)
            outputs.append(output.clone())
            times = np.where(done, 0, times + 1)
            had_state = state is not None
            state = encoder.reset_state(state, torch.tensor(done, device=self.device))
            if had_state and state is None:
                raise _BrokenError("a reset must return the state, not None.")
        return torch.cat(outputs, dim=1)

    def _call(
        self, encoder: TrajEncoder, seq: Tensor, times: Tensor, state: State = None
    ) -> tuple[Tensor, State]:
        result = encoder(seq, time_idxs=times, hidden_state=state, log_dict=None)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise _BrokenError("forward must return the pair (output, hidden state).")
        output, state = result
        if output.shape != (shape := (*seq.shape[:2], encoder.emb_dim)):
            raise _BrokenError(f"its output is {tuple(output.shape)}, not (B, L, emb_dim) {shape}.")
        if not output.isfinite().all():
            raise _BrokenError("its output has NaN or infinite values.")
        return output, state

    def _same(self, found: Tensor, expected: Tensor, problem: str) -> None:
        """Both are (B, L, `emb_dim`)."""
        found, expected = found.float(), expected.float()
        close = torch.isclose(found, expected, rtol=self.tolerance, atol=self.tolerance)
        if not close.all():
            first = int((~close).any(2).any(0).nonzero()[0])
            gap = float((found - expected).abs().max())
            raise _BrokenError(f"{problem}: first at timestep {first}, by up to {gap:.2g}.")
