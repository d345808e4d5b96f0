#!/usr/bin/env python3
"""Runs gradwire from a checkout, under any Python from 3.7 up. See `python run.py --help`."""

import sys

if sys.version_info < (3, 7):  # noqa: UP036
    sys.exit("gradwire needs Python 3.7 or newer.")

if __name__ == "__main__":
    from gradwire.__main__ import main

    sys.exit(main())
