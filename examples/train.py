"""The same as `amago-like train`, as a script for `accelerate launch`."""

import sys

from amago_like.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
