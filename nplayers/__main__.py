"""`python -m nplayers`, the same as the `nplayers` command."""

import sys

from nplayers.cli import main

if __name__ == "__main__":
    sys.exit(main())
