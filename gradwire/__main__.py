"""Makes `python -m gradwire` the same program as `gradwire`."""

import sys

from gradwire.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
