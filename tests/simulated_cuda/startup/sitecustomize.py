"""Python runs this as it starts, if this folder is on PYTHONPATH."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3]))
if "resource_tracker" not in " ".join(sys.orig_argv):  # a helper that has no use for torch
    from tests.simulated_cuda import install

    install()
