"""A simulated CUDA card for a CPU build of torch, so that CI runs the code for GPUs.

    PYTHONPATH=tests/simulated_cuda/startup amago-like train --env CartPole-v1

That path installs the card in a Python process and in all of its children. It needs `g++` once.

A tensor on the card is a plain tensor in host memory that carries CUDA's dispatch key. So torch
itself refuses `.numpy()`, and picks CUDA's autocast rules and optimizers. The card adds CUDA's
errors for mixed devices, for forks and for captures. It replays graphs, and it counts launches,
transfers and waits. It has no cuDNN, NCCL, races, random generator, memory limit or speed.
"""

import sys


def is_installed():
    return "tests.simulated_cuda.runtime" in sys.modules


def install():
    """Give this process the card. Torch must not have been imported yet."""
    assert "torch" not in sys.modules, "Torch looks for CUDA only once, as it is imported."
    from tests.simulated_cuda import shim  # noqa: F401, I001  (before anything imports torch)
    from tests.simulated_cuda import kernels, runtime

    kernels.register()
    runtime.replace_cuda_api()
