"""Compiles shim.cpp against the installed torch, and loads it. It does not import torch."""

import ctypes
import fcntl
import hashlib
import importlib.metadata
import importlib.util
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).with_suffix(".cpp")


def _built_library():
    torch = Path(importlib.util.find_spec("torch").origin).parent
    inputs = SOURCE.read_bytes() + importlib.metadata.version("torch").encode()
    library = Path(sys.prefix, f"simulated-cuda-{hashlib.sha256(inputs).hexdigest()[:12]}.so")
    with open(SOURCE) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # test processes start together
        if not library.exists():
            partial = library.with_suffix(".partial")
            command = ["g++", "-std=c++20", "-shared", "-fPIC", SOURCE, "-o", partial]
            command += [f"-I{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib"]
            subprocess.run([*command, "-lc10", "-ltorch_cpu"], check=True)
            partial.rename(library)
    return library


_library = ctypes.PyDLL(str(_built_library()))
set_label = _library.set_label
set_label.argtypes, set_label.restype = [ctypes.c_void_p, ctypes.c_bool], None
is_capturing = ctypes.c_bool.in_dll(_library, "is_capturing")
