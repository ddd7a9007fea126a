"""Checks whose results stay on a GPU until the engine can afford to wait for them."""

from torch import nn


class DefersChecks(nn.Module):
    """A module that notes a problem in a buffer, where on a CPU it would report it at once."""

    def report(self) -> None:
        """Warn of, or raise, what has been noted. This may wait for the device."""
        raise NotImplementedError


def deferring_modules(network: nn.Module) -> list[DefersChecks]:
    return [module for module in network.modules() if isinstance(module, DefersChecks)]
