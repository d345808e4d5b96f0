import base64
import io
import math
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from gradwire.report import write_report
from gradwire.training.task import Picture

EMPTY = {
    "title": "Job",
    "notes": [],
    "summary": {},
    "metrics": {},
    "headline": [],
    "curves": {},
    "pictures": [],
    "settings": {},
}


class Page(HTMLParser):
    def __init__(self, tmp_path, **contents):
        super().__init__()
        self.elements, self.texts = [], []
        write_report(tmp_path / "report.html", **{**EMPTY, **contents})
        self.feed((tmp_path / "report.html").read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def all(self, wanted):
        return [attributes for tag, attributes in self.elements if tag == wanted]

    def lines(self):
        return [
            np.array([point.split(",") for point in line["points"].split()], float)
            for line in self.all("polyline")
        ]


def test_metrics_appear_with_thresholds_in_one_table(tmp_path):
    metrics = {"dice": 0.712345, "iou": None, "IoU_THS_0.5": 0.9, "IoU_THS_0.75": 0.8, "n": 12345}
    page = Page(tmp_path, metrics=metrics, headline=["dice", "absent"])
    assert page.texts.count("0.7123") == 2
    assert {"undefined", "12,345"} <= set(page.texts)
    assert "threshold t|0.5|0.75|IoU_THS_<t>|0.9|0.8" in "|".join(page.texts)
    assert len(page.all("section")) == 1


def test_users_text_stays_text(tmp_path):
    text = '"><b id=x>$a_b$ & é'
    page = Page(
        tmp_path,
        title=text,
        notes=[text, "undecodable \udcff"],
        summary={text: text},
        metrics={text: 1.0, f"a_THS_{text}": 1.0},
        headline=[text],
        curves={text: [(0, 1)]},
        pictures=[Picture(text, {text: np.zeros((2, 2), np.uint8)})],
        settings={text: text},
    )
    assert not page.all("b")
    assert page.texts.count(text) == 13
    assert page.all("img")[0]["alt"] == text


def test_pictures_are_embedded_and_large_ones_shrunk(tmp_path):
    random = np.random.RandomState(0)
    shapes = [(5, 7), (5, 7, 1), (5, 7, 3), (100, 2048)]
    panels = {str(shape): random.randint(0, 256, shape, np.uint8) for shape in shapes}
    sources = [one["src"] for one in Page(tmp_path, pictures=[Picture("a", panels)]).all("img")]
    assert all(source.startswith("data:image/png;base64,") for source in sources)
    *small, large = (Image.open(io.BytesIO(base64.b64decode(one[22:]))) for one in sources)
    for image, pixels in zip(small, panels.values()):
        np.testing.assert_array_equal(image, pixels.squeeze())
    assert large.size == (512, 25)


def test_a_curve_is_drawn_to_scale(tmp_path):
    (line,) = Page(tmp_path, curves={"loss": [(0, 1.0), (40, 0.0), (10, 0.5)]}).lines()
    shares = (line - line[0]) / (line[-1] - line[0])
    np.testing.assert_allclose(shares, [(0, 0), (0.25, 0.5), (1, 1)], atol=1e-3)
    assert (line[-1] > line[0]).all()


@pytest.mark.parametrize(
    ("values", "remark"),
    [
        ([], "No values"),
        ([math.nan, math.inf], "2 non-finite"),
        ([1, -math.inf, 2], "1 non-finite"),
        ([0.0], "last 0"),
        ([-3.0] * 100, "last -3"),
        ([1, 1 + 1e-15], "last 1"),
        ([1e-300, 1e299], "log scale"),
        ([-1e38, 1e38], "last 1e+38"),
        ([0, 5e-324], "last 4.941e-324"),
    ],
)
def test_awkward_curves_stay_inside_their_chart(tmp_path, values, remark):
    page = Page(tmp_path, curves={"loss": list(enumerate(values, 1))})
    assert any(remark in text for text in page.texts)
    assert bool(page.lines()) == np.isfinite(values).any()
    assert all(((line >= 0) & (line <= (480, 250))).all() for line in page.lines())


def test_a_long_curve_is_thinned_but_keeps_its_spike(tmp_path):
    raw, smooth = Page(tmp_path, curves={"a": [(n, n == 777) for n in range(100_000)]}).lines()
    assert len(raw) <= 800
    assert np.ptp(raw[:, 1]) > 100 * np.ptp(smooth[:, 1]) > 0


def test_it_needs_no_home_and_prints_nothing(tmp_path, pytestconfig):
    contents = {**EMPTY, "curves": {"loss": [(0, 1), (1, 2)]}}
    script = (
        "import pathlib, gradwire.report as report\n"
        f"report.write_report(pathlib.Path({str(tmp_path / 'report.html')!r}), **{contents!r})"
    )
    environment = {"HOME": str(tmp_path / "home"), "PYTHONPATH": str(pytestconfig.rootpath)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]
