import sys

from amago_like.cli import main

if __name__ == "__main__":
    sys.exit(main())
