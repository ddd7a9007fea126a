"""Files of an agent's weights: plain state dicts, with our facts in their metadata."""

from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from amago_like.agent.blueprint import Blueprint
from amago_like.errors import ConfigError, FormatError
from amago_like.nets.layers.calibration import Calibrated
from amago_like.system.devices import on_host
from amago_like.system.files import (
    atomic_write,
    check_version,
    read_tensors,
    write_json,
    write_tensors,
)

FORMAT_VERSION = 1
_KEY = "amago_like"
EXPORTED_WEIGHTS, EXPORTED_DESCRIPTION = "policy.safetensors", "policy.json"


def write_weights(path: Path, agent: nn.Module, durable: bool = False, **facts: Any) -> None:
    state: Any = on_host(agent.state_dict())
    state._metadata[_KEY] = {"format_version": FORMAT_VERSION, **facts}
    write_tensors(path, state, durable)


def read_weights(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the state dict, and the facts saved with it. A user's own `torch.save` has none."""
    if path.suffix == ".safetensors":
        return _read_exported(path), {}
    state = read_tensors(path)
    if not isinstance(state, dict):
        raise FormatError(f"{path} does not hold a state dict.")
    facts = dict(getattr(state, "_metadata", {}).get(_KEY, {}))
    check_version(path, facts.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
    return state, facts


def misfit(agent: nn.Module, state: dict[str, Any]) -> str | None:
    """Return the first reason why `state` cannot be loaded, or None. Nothing is overwritten."""
    # A calibration that has not moved is in no state dict, and any other may take its place.
    optional = {
        f"{path}.calibration".lstrip("."): module.calibration
        for path, module in agent.named_modules(remove_duplicate=False)
        if isinstance(module, Calibrated)
    }
    ours, state = optional | agent.state_dict(), optional | state
    for name in [*ours, *state]:
        saved, needed = (
            tuple(getattr(weights[name], "shape", ())) if name in weights else "missing"
            for weights in (state, ours)
        )
        if saved != needed:
            return f"'{name}' is {saved} there, and {needed} here"
    return None


def load_weights(agent: nn.Module, state: dict[str, Any], source: Path) -> None:
    if reason := misfit(agent, state):
        raise ConfigError(f"The weights in {source} do not fit this agent's settings: {reason}.")
    agent.load_state_dict(state)


def write_export(folder: Path, agent: nn.Module, blueprint: Blueprint) -> None:
    """Write an export. The description is written last, so a folder that has one is whole."""
    state = on_host(agent.state_dict())
    if odd := [name for name, value in state.items() if not isinstance(value, Tensor)]:
        raise ConfigError(f"Only tensors can be exported, and the agent's '{odd[0]}' is not one.")
    tensors = {name: value.contiguous().clone() for name, value in state.items()}
    with atomic_write(folder / EXPORTED_WEIGHTS) as file:
        file.write(safetensors.torch.save(tensors, {_KEY: str(FORMAT_VERSION)}))
    write_json(folder / EXPORTED_DESCRIPTION, blueprint.to_shared_json())


def _read_exported(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "pt", backend="pread") as file:
            version = (file.metadata() or {}).get(_KEY, "")
            check_version(path, int(version) if version.isdigit() else None, FORMAT_VERSION)
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise FormatError(f"{path} is damaged: {error}") from error
