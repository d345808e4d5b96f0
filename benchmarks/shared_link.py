"""Training under each pipeline arrangement, where images and gradients share a link of 1 Gb/s.

Run as `-m gradwire.benchmarks.shared_link DATA`.
"""

import sys

from gradwire.benchmarks.shared_link_trials import COMPRESSORS
from gradwire.benchmarks.timing import print_table
from gradwire.benchmarks.two_hosts import two_hosts


def main(data: str) -> None:
    with two_hosts() as hosts:
        rates = hosts.figures_of("shared_link_trials", [data], 1000)
    print_table(
        f"Examples per second on {hosts.describe('1 Gb/s')}",
        ["", *COMPRESSORS],
        [[split, *(f"{row[name]:.0f}" for name in COMPRESSORS)] for split, row in rates.items()],
    )


if __name__ == "__main__":
    main(sys.argv[1])
