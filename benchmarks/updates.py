"""A U-Net step with `--sync updates` at 10 Mb/s, and the bytes of its payload."""

from benchmarks.exchanges import ALONE
from benchmarks.harness import print_table, time_exchanges
from gradwire.launcher.namespaces import linked_hosts

CONTENDERS = ("topk@0.01", "topk+sign@0.01@sync=updates", "topk+sign@0.001@sync=updates")


def main() -> None:
    with linked_hosts(mbits=10, cores_each=1) as hosts:
        figures = time_exchanges(hosts.gradwire("launch"), "unet", CONTENDERS)
    alone, rows = figures.pop(ALONE)["seconds"], []
    for name, each in figures.items():
        step, fewer = each["seconds"] / alone, each["dense"] / each["received"]
        rows.append([name, f"{step:.2f}x", f"{each['received']:,}", f"{fewer:,.0f}x"])
    print_table(
        f"A U-Net step on two hosts at 10 Mb/s, which takes {1000 * alone:.0f} ms with {ALONE}",
        ["", "step", "payload, bytes", "fewer than dense"],
        rows,
    )
