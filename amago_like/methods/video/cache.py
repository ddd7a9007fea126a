"""The feature cache: a folder for each encoder setting, and in it a file for each clip."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError, safe_open

from amago_like.errors import ConfigError, warn
from amago_like.methods.video.encoders import PatchEncoder
from amago_like.methods.video.sources import Clip
from amago_like.system.files import PathLike, atomic_write, cache_home, require_writable, write_json

FORMAT_VERSION = 1  # part of the key, so that no release reads another's files wrongly
FEATURES, PICTURES = "features", "pictures"


def require_matching(name: str, frames: int, actions: int) -> None:
    """Refuse a clip unless it has an action for each frame, or for each but the last."""
    if actions not in (frames - 1, frames):
        raise ConfigError(
            f"{name} has {frames} frames and {actions} actions, but needs {frames - 1} or "
            f"{frames}: action t leads from frame t to frame t+1."
        )


class FeatureCache:
    """Stores features under hashes of their frames, atomically, so that runs can share them.

    Each file holds `features` (L, P, C) float16 and the `pictures` (L, side, side, 3) behind them.
    """

    def __init__(self, root: PathLike | None, encoder: PatchEncoder, frame_skip: int) -> None:
        root = cache_home() / "features" if root is None else root
        key = encoder.signature | {"frame_skip": frame_skip, "format_version": FORMAT_VERSION}
        digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
        self.folder = Path(root).expanduser() / digest[:16]
        self._encoder, self._frame_skip = encoder, frame_skip
        require_writable(self.folder)
        write_json(self.folder / "key.json", key)

    def fill(self, clip: Clip, device: torch.device) -> tuple[Path, int]:
        """Encode the clip unless it is cached. Return its file, and its number of frames."""
        path = self.folder / f"{clip.fingerprint}.safetensors"
        length = _cached_length(path)
        if length is None:
            frames = clip.read_frames()
            length = len(frames)
            kept = torch.tensor(frames[:: self._frame_skip], device=device)
            pictures = self._encoder.resize(kept)
            arrays = {FEATURES: self._encoder(pictures), PICTURES: pictures.contiguous()}
            tensors = {name: values.cpu().numpy() for name, values in arrays.items()}
            with atomic_write(path) as file:
                file.write(safetensors.numpy.save(tensors, {"frames": str(length)}))
        require_matching(clip.name, length, len(clip.actions))
        return path, length


def _cached_length(path: Path) -> int | None:
    """Return the clip's number of frames before frame skipping, or None on a cache miss."""
    if not path.exists():
        return None
    try:
        with safe_open(path, "np") as file:
            return int((file.metadata() or {})["frames"])
    except (SafetensorError, KeyError, ValueError) as error:
        warn(f"{path} is damaged ({error}). It is worked out again.")
        return None


@dataclass
class CachedRows:
    """An array in a cache file. Only the rows that are asked for are read."""

    path: Path
    name: str

    def __getitem__(self, rows: slice) -> np.ndarray:
        with safe_open(self.path, "np") as file:
            return file.get_slice(self.name)[rows]
