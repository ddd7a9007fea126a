"""What this machine offers, and how much of it one process should take."""

import ctypes
import os
import platform
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import joblib
import torch


def available_cores() -> int:
    """Return this rank's share of the cores that the affinity and the container's quota allow."""
    return max(1, joblib.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def memory_bytes() -> int:
    """Return this rank's share of the machine's memory, or of the container's."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit_file = Path("/sys/fs/cgroup/memory.max")
    if limit_file.exists() and (limit := limit_file.read_text().strip()) != "max":
        total = min(total, int(limit))
    return total // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


@contextmanager
def torch_threads(wanted: int) -> Iterator[None]:
    """Use at most `wanted` threads for a block, and never more than were set outside it."""
    before = torch.get_num_threads()
    threads = max(1, min(wanted, before))
    if threads != before:
        torch.set_num_threads(threads)
    try:
        yield
    finally:
        if threads != before:
            torch.set_num_threads(before)


def keep_freed_memory() -> None:
    """Tell glibc to reuse freed tensors.

    By default it hands large blocks back to the kernel, and every update then pays a page
    fault for each 4 KiB of activations.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 256 << 20)
        mallopt(trim_threshold, 1 << 30)


def peak_memory_mb() -> float:
    """Return the most memory that this process has held."""
    bytes_per_unit = 1 if platform.system() == "Darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e6
