"""The chart of the link benchmark."""

from xml.etree import ElementTree

import pytest

from gradwire.benchmarks import link_chart
from gradwire.benchmarks.exchanges import ALONE, PEERS, TOP_K


@pytest.mark.parametrize("link, where", [("1 Gb/s", "two hosts"), ("shared memory", "one host")])
def test_it_says_what_was_measured_and_draws_to_scale(link, where):
    case = {name: {"seconds": 0.04} for name in (ALONE, *PEERS)}
    svg = link_chart.draw({link: {"ncf": {**case, TOP_K: {"seconds": 0.01}}}})
    assert f"step on {where}" in svg and ("namespaces" in svg) == (where == "two hosts")
    _, *bars = ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}rect")
    assert float(bars[0].get("width")) == 4 * float(bars[-1].get("width"))
