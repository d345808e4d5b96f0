"""A training step of the tiny U-Net on two ranks of one host, with and without an exchange."""

import gradwire.tensorflow as hvd
from gradwire.benchmarks.exchanges import ALONE, TOP_K, measure
from gradwire.benchmarks.timing import print_table, print_target


def main() -> None:
    hvd.init()
    seconds = {name: figures["seconds"] for name, figures in measure("unet").items()}
    if hvd.rank() == 0:
        print_table(
            f"A U-Net step on {hvd.size()} ranks, two 64x64 crops each, over shared memory",
            ["", "ms", "of no exchange"],
            [
                [name, f"{1000 * each:.1f}", f"{each / seconds[ALONE]:.3f}x"]
                for name, each in seconds.items()
            ],
        )
        cost = seconds[TOP_K] / seconds[ALONE]
        print_target("top-k takes at most 1.10x no exchange", f"{cost:.3f}x", cost <= 1.10)


if __name__ == "__main__":
    main()
