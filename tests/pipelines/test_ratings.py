"""Reading ratings in many spellings, splitting them, and drawing negatives."""

import csv
import datetime
import io
import random
import re
import sys

import numpy as np
import pytest

from gradwire.errors import DataError, SetupError, UsageError
from gradwire.estimators.ncf.catalogue import Catalogue
from gradwire.pipelines.ratings import times
from gradwire.pipelines.ratings.layout import SEPARATORS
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
    rated = [
        [split.item_ids[i] for i in Catalogue.of(split).rated_by(u)]
        for u in range(len(split.user_ids))
    ]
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
    "content", ["", HEADER, "words\n", "PK\3\4\0\0", "a," * 1001, HEADER + '1,"2\n' + PLAIN]
)
def test_what_is_no_table_is_refused_even_when_skipping(read, content):
    with pytest.raises(DataError, match=r"table\.csv"):
        read(content, skip_bad=True)


def latest(read, *times, **options):
    """The position of the latest of a user's times."""
    lines = "".join(f'a,{at},"{time}"\n' for at, time in enumerate(times))
    return int(histories(read("user,item,time\n" + lines, **options))["a"][1])


@pytest.mark.parametrize(
    "later, earlier",
    [
        ("01022021", "31012021"),
        ("1022021", "31012021"),
        ("01012022", "12312021"),
        ("01022021000000", "31012021235959"),
        ("20210201", "20210131"),
        ("Sun Mar 14 2021 08:00:00 GMT+0000", "Sun Mar 14 2021 12:00:00 GMT+0500 (Pakistan Time)"),
        ("2021-03-14 12:00 UTC-5", "2021-03-14T16:59:59Z"),
        ("Sun Mar 14 12:00:00 -0030 2021", "Sun, 14 Mar 2021 12:29:00 +0000"),
        ("14/Mar/2021:12:00:00 +0100", "20210314T105959Z"),
        ("03/14/2021 01:00:00 PM", "03/14/2021 12:59:59 PM"),
        ("3/14/2021 1:00\u202fa.m.", "3/14/2021 12:59 AM"),
        ("March 14th, 2021 at 3pm", "2021/3/14 14:59"),
        ("2021-03-14 12:00:00.5", "2021-03-14 12:00:00.499999"),
        ("1.500076801000000000e+09", "1500076800"),
        ("44270", "2021-03-14"),
        ("2021-3-14 3:10:7", "2021-3-14 3:5:8"),
        ("2021-03-14 13", "2021-03-14 1259"),
        ("2021-03-14 12h31", "2021-03-14 123059"),
        ("100100", "100099"),
        ("10", "9"),
    ],
)
def test_times_are_put_in_order(read, later, earlier):
    assert (latest(read, later, earlier), latest(read, earlier, later)) == (0, 1)


@pytest.mark.parametrize(
    "times, answers",
    [
        (("01022021", "02012021"), {"dmy": 0, "mdy": 1}),
        (("010221", "310121"), {"dmy": 0, "ymd": 1, "number": 1}),
        (("0102210900", "3101210900"), {"dmy": 0, "number": 1}),
        (("010221090000", "310121090000"), {"dmy": 0, "number": 1}),
        (("0102202109", "3101202109"), {"dmy": 0, "number": 1}),
        (("21/03/14", "20/03/15"), {"dmy": 1, "ymd": 0}),
        (("21-Mar-14", "20-Mar-15"), {"dmy": 1, "ymd": 0}),
    ],
)
def test_times_with_two_orders_are_refused_with_each(read, times, answers):
    with pytest.raises(DataError) as refusal:
        latest(read, *times)
    assert set(answers) <= set(re.findall(r"date_order=(\w+)", str(refusal.value)))
    assert {order: latest(read, *times, date_order=order) for order in answers} == answers


@pytest.mark.parametrize("time", ["2021-02-30", "March 2021", "12:00", "2021-03-14 12:00 EST"])
def test_what_is_no_whole_time_is_a_bad_line(read, time):
    with pytest.raises(DataError, match="line 3: the time"):
        latest(read, "2021-03-14", time)


def test_each_shape_of_time_is_analysed_once(read, monkeypatch):
    shapes, analyse = [], times._shaped_dates
    monkeypatch.setattr(times, "_shaped_dates", lambda *a: shapes.append(a[0]) or analyse(*a))
    spell = dated("%m/%d/%Y %I:%M:%S %p")
    assert latest(read, *(spell(1_615_000_000 - 977 * n) for n in range(5000))) == 0
    assert sorted(shapes) == ["00/00/0000 00:00:00 am", "00/00/0000 00:00:00 pm"]


def test_zeros_are_counted_and_the_reading_is_stated(read):
    assert "2 line(s) with 0 or less in label are positives" in (
        read("user,item,label\na,x,0\na,y,1\na,z,0\n", is_version_1=True).description
    )
    content = 'user;item;stars;date\né;x;4.5E+00;13.01.2021\né;"y";0,0;01.02.2021\n'
    split = read(content.encode("cp1252"))
    assert histories(split) == {"é": (["x"], "y")}
    how = "read as Windows-1252, separated by ';', CSV quotes, times as dates (dmy); 1 line(s) with"
    assert how in split.description


@pytest.mark.parametrize(
    "content, line",
    [
        ("José,x\nJosé,y\n".encode() + "José,z\n".encode("cp1252"), 3),
        ("x,José\ny,José".encode()[:-1], 2),
        ("a,x\na,y\na,José".encode()[:-1], 3),
        ("a,x\nИван,x\nИван,y\n".encode("cp1251"), 2),
        ("a,x\na,y\n".encode("utf-16-le"), 1),
    ],
)
def test_an_undecodable_byte_is_refused_with_its_line(read, content, line):
    with pytest.raises(DataError, match=f"line {line}: .*If the whole file.*encoding=NAME"):
        read(content, skip_bad=True)


def test_an_encoding_can_be_named(read):
    content = "Иван,x\nИван,y\n"
    for encoding in ("cp1251", "utf-16-le"):
        assert histories(read(content.encode(encoding), encoding=encoding)) == {
            "Иван": (["x"], "y")
        }
    with pytest.raises(DataError, match="encoding=russian is unknown"):
        read(content, encoding="russian")


def test_two_separators_are_refused_until_one_is_named(read):
    content = "a;1,x\na;1,y\n"
    with pytest.raises(DataError, match="separator=semicolon.*separator=comma"):
        read(content)
    assert histories(read(content, separator="comma")) == {"a;1": (["x"], "y")}
    assert histories(read(content, separator="semicolon")) == {"a": (["1,x"], "1,y")}
    assert histories(read("a;1,x,5\na;1,y,4\n")) == {"a;1": (["x"], "y")}


@pytest.mark.parametrize("notes", [('"Heroes" live', "-", "-"), ('"Weird', "-", '12"')])
def test_quotes_that_may_be_text_are_refused_until_that_is_said(read, notes):
    content = "user\titem\tnote\n" + "".join(f"a\t{i}\t{note}\n" for i, note in zip("xyz", notes))
    with pytest.raises(DataError, match="line 2: .*quotes=none") as refusal:
        read(content)
    assert "skip" not in str(refusal.value)
    assert histories(read(content, quotes="none")) == {"a": (["x", "y"], "z")}


def test_lines_are_counted_past_a_cell_of_several(read):
    with pytest.raises(DataError, match="line 6: has no item"):
        read('user,item,note\na,x,"one\ntwo"\n\na,y,,,\na,,\n')


def test_most_lines_may_belong_to_quoted_cells(read):
    content = "user,item,time,review\n" + table('{u},{i},{t},"Good.\n\nReally.\nYes."\n')
    assert histories(read(content)) == histories(read(PLAIN))


def test_a_header_may_be_commented_as_by_numpy(read):
    content = "# user item rating time\n" + table("{u} {i} {r} {t}\n")
    assert histories(read(content)) == histories(read(PLAIN))


def test_a_header_that_is_wider_than_every_line_is_refused(read):
    with pytest.raises(DataError, match=r"line 2: has 2 field\(s\), not 3"):
        read("user item note\na x\na y\n")


def test_a_header_among_the_ratings_is_no_rating_and_hides_none(read):
    joined = "user,item\na,x\nuser,item\na,y\n"
    with pytest.raises(DataError, match="line 3: repeats the header"):
        read(joined)
    assert histories(read(joined, 1, skip_bad=True)) == {"a": (["x"], "y")}
    with pytest.raises(DataError, match="line 92: is a header, but 91 lines above"):
        read(PLAIN + HEADER + PLAIN)


def test_skipping_is_not_advised_for_many_bad_lines(read):
    with pytest.raises(DataError, match=r"line 92: has 5 field\(s\), not 4\. Bad lines: 30\.$"):
        read(PLAIN + "7,3,4,5,1500076800\n" * 30)


ID_FORMS = [
    "{}",
    "{}",
    "José {}",
    "a,{}",
    "a;{}",
    "{}|b",
    "n::{}",
    "a\t{}",
    '{}"',
    '"{}" b',
    "Иван{}",
]
TIME_FORMS = [
    *("%Y-%m-%d %H:%M:%S", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M:%S %p", "%d.%m.%y %H:%M"),
    *("%y/%m/%d %H:%M", "%d%m%Y%H%M", "%m%d%Y%H%M%S", "%Y%m%d%H%M", "%d-%b-%y %H:%M"),
    *("%Y-%m-%dT%H:%M:%S%z", "%a %b %d %Y %H:%M:%S GMT%z", "%a, %d %b %Y %H:%M:%S %z", "s", "ms"),
    "%B %d, %Y %I%p",
]  # fmt: skip


def spelled_at_random(draw):
    """A generated table's rows, its bytes, and the settings that would describe them."""
    user, item, form = draw.choice(ID_FORMS), draw.choice(ID_FORMS), draw.choice(TIME_FORMS)
    hours = draw.sample(range(draw.choice([100, 20_000])), 60)
    rows = [
        (user.format(draw.randrange(6)), item.format(draw.randrange(20)), 3.5, 1.6e9 + 3600 * hour)
        for hour in hours
    ]

    def spell(seconds):
        zone = datetime.timezone(
            datetime.timedelta(hours=draw.randint(-16, 16) / 2 * ("%z" in form))
        )
        unix = {"s": f"{seconds:.0f}", "ms": f"{seconds:.0f}000"}
        return unix.get(form) or datetime.datetime.fromtimestamp(seconds, zone).strftime(form)

    name, rating = draw.choice(list(SEPARATORS)), draw.choice(["3.5", "3,5", "3.5E+00"])
    mark = SEPARATORS[name]
    cells = [["user", "item", "rating", "time"]] * draw.randrange(2)
    cells += [[user, item, rating, spell(seconds)] for user, item, _, seconds in rows]
    quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONE])
    if any(mark in cell for row in cells for cell in row):
        quoting = csv.QUOTE_ALL if mark == "::" or quoting else csv.QUOTE_MINIMAL
    text = io.StringIO()
    if quoting == csv.QUOTE_NONE:
        text.writelines(mark.join(row) + "\n" for row in cells)
    else:
        csv.writer(text, delimiter=mark.replace("::", "\1"), quoting=quoting).writerows(cells)
    legacy = "cp1251" if "Иван" in user + item else "cp1252"
    encoding = draw.choice(["utf-8", "utf-8-sig", "utf-16", legacy])
    if "José" in user + item and encoding == "cp1251":
        encoding = "utf-32"
    order = "".join(
        dict.fromkeys(re.sub("[^dmy]", "", re.sub("[bB]", "m", form).replace("Y", "y")))
    )
    settings = {
        "separator": name,
        "quotes": "none" if quoting == csv.QUOTE_NONE else "csv",
        "encoding": encoding,
        "date_order": order if len(order) == 3 else "auto",
    }
    return rows, text.getvalue().replace("\1", "::").encode(encoding), settings


def test_a_spelling_gives_the_clean_split_or_asks_for_a_setting_that_does(read):
    asked = 0
    for seed in range(200):
        rows, content, settings = spelled_at_random(random.Random(seed))
        given = {}
        while True:
            try:
                assert histories(read(content, **given)) == expected(rows), seed
                break
            except DataError as error:
                wanted = set(re.findall(r"--set (\w+)=", str(error))) & set(settings) - set(given)
                assert wanted, (seed, error)
                given.update({key: settings[key] for key in wanted})
        asked += bool(given)
    assert asked < 40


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
        *trained, held_out = Catalogue.of(split).rated_by(user)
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


@pytest.mark.parametrize(
    "header, cells, message",
    [
        ("user,item,rating,Time", "4,evening", "no good time.*columns=user,item,rating,-`"),
        ("user,item,rating", "liked", "no good rating.*columns=user,item,-`"),
        ("user,item,Year,Month,Day", "2021,3,14", "spread over the columns 'Year', 'Month', 'Day'"),
        ("user,item,year,month,date", "2021,3,14", "spread over the columns"),
        ("user,item,dd,mm,yyyy", "14,3,2021", "spread over the columns 'yyyy', 'mm', 'dd'"),
        ("", "4,2021,3,14", "spread over several columns"),
    ],
)
def test_a_column_that_holds_no_whole_value_is_named_with_a_remedy(read, header, cells, message):
    content = header + "\n" + table("{u},{i}," + cells + "\n")
    with pytest.raises(DataError, match=message):
        read(content)
    read(content, columns="user,item" + ",-" * len(cells.split(",")))


def test_parts_of_a_date_beside_a_whole_one_or_in_version_1_are_ignored(read):
    expected = read(PLAIN).fingerprint()
    beside = "user,item,time,year,month,day\n" + table("{u},{i},{t},2021,3,14\n")
    assert read(beside).fingerprint() == expected
    alone = "user,item,yyyy,mm,dd\n" + table("{u},{i},2021,3,14\n")
    assert "yyyy, mm, dd ignored" in read(alone, is_version_1=True).description


@pytest.mark.parametrize(
    "name, no, yes, kept",
    [
        ("label", "0", "1", "wy"),
        ("clicked", "False", "True", "wy"),
        ("bought", "no", "Yes", "wy"),
        ("rating", "-1", "1", "wy"),
        ("rating", "0", "5", "wxyz"),
        ("verified", "0", "1", "wxyz"),
    ],
)
def test_a_line_that_says_no_is_no_positive(read, name, no, yes, kept):
    split = read(f"user,item,{name}\na,w,{yes}\na,x,{no}\na,y,{yes}\na,z,{no}\n")
    assert histories(split) == {"a": (list(kept[:-1]), kept[-1])}
    assert ("ignored" in split.description) == (name == "verified")
