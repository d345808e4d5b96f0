"""Reading ratings in many spellings, splitting them, and drawing negatives."""

import datetime
import sys

import numpy as np
import pytest

from gradwire.errors import DataError, SetupError, UsageError
from gradwire.pipelines.ratings.negatives import TrainingPairs, evaluation_candidates
from gradwire.pipelines.ratings.reading import read_ratings
from gradwire.pipelines.ratings.split import leave_latest_out

DAY = 86_400
_random = np.random.RandomState(0)
ROWS = [
    (str(7 * user), str(3 * item), 3.5, 1_500_076_800 + DAY * int(day))
    for user, item, day in _random.randint(1, [9, 30, 60], (90, 3))
] + [("99", "1000", 4.0, 1_500_076_800)]
HEADER = "userId,movieId,rating,timestamp\n"


def table(template, spell=str):
    return "".join(
        template.format(u=u, i=i, r=r, c=str(r).replace(".", ","), t=spell(t))
        for u, i, r, t in ROWS
    )


def dated(form):
    return lambda seconds: datetime.datetime.utcfromtimestamp(seconds).strftime(form)


PLAIN = table("{u},{i},{r},{t}\n")


@pytest.fixture
def read(tmp_path):
    def write_and_split(content, min_ratings=2, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return leave_latest_out(read_ratings(path, **options), min_ratings)

    return write_and_split


def histories(split):
    rated = [[split.item_ids[i] for i in split.rated_by(u)] for u in range(len(split.user_ids))]
    return {user: (sorted(items[:-1]), items[-1]) for user, items in zip(split.user_ids, rated)}


def expected(rows):
    by_user = {}
    for user, item, _, _ in sorted(rows, key=lambda row: row[3]):
        by_user.setdefault(user, []).append(item)
    return {u: (sorted(set(i) - {i[-1]}), i[-1]) for u, i in by_user.items() if len(set(i)) > 1}


SPELLINGS = {
    "ml-20m": HEADER + PLAIN,
    "ml-1m": table("{u}::{i}::{r}::{t}\n"),
    "ml-100k": table("{u}\t{i}\t{r}\t{t}\n"),
    "bom-crlf": "\ufeff" + (HEADER + PLAIN).replace("\n", "\r\n"),
    "cr": (HEADER + PLAIN).replace("\n", "\r"),
    "utf-16": (HEADER + PLAIN).replace(",", "\t").encode("utf-16"),
    "cp1252": ("Café ratings\n" + HEADER + PLAIN).encode("cp1252"),
    "semicolons": "sep=;\nUSER;ITEM;Stars;Date\n" + table("{u};{i};{c};{t}\n", dated("%d.%m.%Y")),
    "bare-semicolons": table("{u};{i};{c};{t}\n"),
    "titles": "Export, May,,,\n,,,\n" + HEADER + table("{u},{i},{r},{t},,\n\n"),
    "reordered": "When,Note,Product ID,customer_id\n" + table('{t},"a,\nb","{i}", {u}\n'),
    "no-rating": table("{u},{i},{t}\n"),
    "month-first": HEADER + table("{u},{i},{r},{t}\n", dated("%m/%d/%y %I:%M %p")),
    "iso": HEADER + table("{u},{i},{r},{t}\n", dated("%Y-%m-%dT%H:%M:%SZ")),
    "month-names": HEADER + table('{u},{i},{r},"{t}"\n', dated("%b %d, %Y")),
    "serials": HEADER + table("{u},{i},{r},{t}\n", lambda t: t / DAY + 25569),
    "mixed-units": HEADER + table("{u},{i},{r},{t}\n", lambda t: t * 1000 ** (t // DAY % 2)),
    "grouped": HEADER + table('{u},{i},{r},"{t}"\n', "{:,}".format),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_split(read, name):
    split = read(SPELLINGS[name])
    assert histories(split) == expected(ROWS)
    assert split.fingerprint() == read(PLAIN).fingerprint()


def test_ids_stay_text_and_the_last_line_is_held_out_without_times(read):
    split = read("user,item\n007,NA\n7,null\n007,1.0\n7,NA\n007,1\n")
    assert histories(split) == {"007": (["1.0", "NA"], "1"), "7": (["null"], "NA")}
    assert histories(read("07,1\n7,01\n07,2\n7,1\n")) == {"07": (["1"], "2"), "7": (["01"], "1")}


def test_an_accent_is_the_same_in_both_of_its_forms(read):
    assert histories(read("Zo\u00eb,x\nZoe\u0308,y\n")) == {"Zo\u00eb": (["x"], "y")}


def test_what_is_dropped_is_counted(read):
    description = read("a,x\na,y\na,x\nb,z\nc,x\nc,x\n").description
    for part in ("1 repeated", "1 user(s) with under 2", "1 user(s) of a single", "1 item(s)"):
        assert part in description
    with pytest.raises(DataError, match="no user has 20 ratings; the most is 2.*min_ratings=2"):
        read("a,x\na,y\n", min_ratings=20)


@pytest.mark.parametrize(
    "line", ["7,3", "7,3,4,5,1500000000", ",3,4,1", "7,3,good,1", "7,3,4,", "7,3,4,1.5E+09"]
)
def test_a_bad_line_is_named_or_skipped(read, line):
    content = f"{HEADER}\n{line}\n{PLAIN}"
    with pytest.raises(DataError, match=r"table\.csv, line 3: "):
        read(content)
    split = read(content, skip_bad=True)
    assert len(split.skipped) == 1
    assert histories(split) == expected(ROWS)


def test_ambiguous_dates_are_refused_only_where_the_order_depends_on_them(read):
    content = "user,item,date\na,x,01/02/2020\na,y,02/01/2020\n"
    with pytest.raises(DataError, match="line 2.*date_order=dmy.*date_order=mdy"):
        read(content)
    assert histories(read(content, date_order="dmy"))["a"][1] == "x"
    assert histories(read(content, date_order="mdy"))["a"][1] == "y"
    assert histories(read(content.replace("02/01", "01/01")))["a"][1] == "x"
    with pytest.raises(DataError, match="another order"):
        read(content + "a,z,13/01/2020\na,w,01/13/2020\n")


@pytest.mark.parametrize("header", ["a,b,c,d", "user,item,rating,zeit", "user,item,date,time"])
def test_unclear_columns_are_refused_until_they_are_named(read, header):
    with pytest.raises(DataError, match="--set columns="):
        read(f"{header}\n{PLAIN}")
    assert histories(read(f"{header}\n{PLAIN}", columns="user,item,-,time")) == expected(ROWS)
    with pytest.raises(UsageError, match="columns must list"):
        read(f"{header}\n{PLAIN}", columns="user,user")


@pytest.mark.parametrize(
    "content", ["", HEADER, "words\n", "PK\3\4\0\0", HEADER + '1,"2\n' + PLAIN]
)
def test_what_is_no_table_is_refused_even_when_skipping(read, content):
    with pytest.raises(DataError, match=r"table\.csv"):
        read(content, skip_bad=True)


def test_a_folder_gives_its_ratings(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/own.tsv").write_text(PLAIN)
    assert read_ratings(tmp_path).origin.endswith("own.tsv")
    (tmp_path / "set/tags.csv").write_text(PLAIN)
    with pytest.raises(DataError, match="has 2 tables"):
        read_ratings(tmp_path)
    (tmp_path / "set/u.data").write_text(PLAIN)
    assert read_ratings(tmp_path).origin.endswith("u.data")


def test_a_missing_pandas_is_explained(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(SetupError, match="pip install pandas"):
        read(PLAIN)


def test_evaluation_negatives_are_uniform_over_the_items_outside_training(read):
    everything = "".join(f"5,{item},1,1\n" for item in sorted({row[1] for row in ROWS}))
    split = read(PLAIN + everything)
    assert "1 user(s) rated every item" in split.description
    for user, row in enumerate(evaluation_candidates(split, 20_000)):
        *trained, held_out = split.rated_by(user)
        items, counts = np.unique(row[:-1], return_counts=True)
        assert row[-1] == held_out
        assert set(items) == set(range(len(split.item_ids))) - set(trained)
        np.testing.assert_allclose(counts, counts.mean(), rtol=0.2)


def test_an_epoch_has_each_positive_once_and_negatives_that_follow_the_seeds(read):
    split = read(PLAIN)
    source = TrainingPairs(split, 4)
    seeds = np.random.RandomState(1).randint(2**64, size=(2, len(source)), dtype=np.uint64)
    first, second = (source.load_many(np.arange(len(source)), one) for one in seeds)
    is_positive = first["label"] == 1
    assert is_positive.mean() == 0.2
    np.testing.assert_array_equal(first["user"], np.repeat(split.users, 5))
    np.testing.assert_array_equal(second["item"][is_positive], split.items)
    assert np.mean(first["item"][~is_positive] == second["item"][~is_positive]) < 0.15
