"""Bytes to text, and the limits that every reader shares."""

import tracemalloc

import pytest

from gradwire.errors import DataError
from gradwire.launcher import read_hosts
from gradwire.pipelines.io.class_names import read_class_names
from gradwire.pipelines.ratings.reading import read_ratings
from gradwire.text import MIB, read_text


@pytest.mark.parametrize(
    "encoding, name",
    [
        ("utf-8", "UTF-8"),
        ("utf-8-sig", "UTF-8"),
        ("utf-16", "UTF-16"),
        ("utf-32", "UTF-32"),
        ("cp1252", "Windows-1252"),
    ],
)
def test_an_encoding_is_found_and_named(tmp_path, encoding, name):
    (tmp_path / "a").write_bytes("größe\r\n€\rcafé".encode(encoding))
    assert read_text(tmp_path / "a") == ("größe\n€\ncafé", name)


def test_a_line_may_be_as_long_as_the_limit(tmp_path):
    (tmp_path / "a").write_text("a\n" + "b" * MIB + "\nc")
    assert len(read_text(tmp_path / "a").content) == MIB + 4
    (tmp_path / "a").write_text("a\n" + "b" * (MIB + 1) + "\nc")
    with pytest.raises(DataError, match="line 2: is over the limit of 1 MiB a line"):
        read_text(tmp_path / "a")


@pytest.mark.parametrize("read", [read_ratings, read_class_names, lambda p: read_hosts(str(p))])
def test_a_line_of_a_gigabyte_is_refused_without_reading_it(tmp_path, read):
    with (tmp_path / "a").open("wb") as file:
        file.write(b"a,b")
        file.truncate(1000 * MIB)
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=r"over the limit of \d+ MiB"):
            read(tmp_path / "a")
        assert tracemalloc.get_traced_memory()[1] < 16 * MIB
    finally:
        tracemalloc.stop()


def test_a_few_cyrillic_words_in_a_large_file_are_not_taken_for_windows_1252(tmp_path):
    lines = [f"user{number},item{number},5" for number in range(20_000)]
    lines[777] = "user777,\u043a\u043d\u0438\u0433\u0430,5"
    path = tmp_path / "ratings.csv"
    path.write_bytes("\n".join(lines).encode("cp1251"))
    with pytest.raises(DataError, match="another encoding"):
        read_text(path, 1 << 24)
