"""Files as people save them give the events of a clean one, or an error that names the line."""

import gzip
from datetime import UTC, datetime, timedelta, timezone

import duckdb
import pytest

from plait.rec._columns import Columns
from plait.rec._ids import Ids
from plait.rec._reading import read_events
from plait.rec._rows import EventFile

pytestmark = pytest.mark.filterwarnings("ignore:.*ids are text")

# Out of order, with a tie, and with ids that only text keeps apart.
ROWS = [
    ("007", "b", 1706693400),
    ("7", "é 1", 1704067200),
    ("007", "12345678901234567890", 1704153600),
    ("007", "a", 1706693400),
]
EXPECTED = {
    "007": [("12345678901234567890", 1704153600), ("b", 1706693400), ("a", 1706693400)],
    "7": [("é 1", 1704067200)],
}


def text(header="user,item,time", line="{0},{1},{2}", time=str):
    return (
        "\n".join([*filter(None, [header]), *(line.format(user, item, time(when)) for user, item, when in ROWS)]) + "\n"
    )


def dated(form):
    return text(line='{0},{1},"{2}"', time=lambda when: datetime.fromtimestamp(when, UTC).strftime(form))


def read(folder, contents, sep=None, options=None, **columns):
    folder.mkdir(exist_ok=True)
    path = folder / "events[1].data"
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    events = read_events(EventFile(path, Columns(**columns), sep, **options or {}))
    pairs = [(events.item_ids[item], time) for item, time in zip(events.items, events.seconds, strict=True)]
    return {
        user: pairs[events.offsets[place] : events.offsets[place + 1]] for place, user in enumerate(events.user_ids)
    }


@pytest.mark.parametrize(
    "contents",
    [
        text(),
        text().rstrip(),
        text().replace(",", "\t"),
        "sep=;\n" + text().replace(",", ";"),
        "\ufeff" + text().replace("\n", "\r\n"),
        text().replace("\n", "\r"),
        text().replace("\n", "\n\n,,\n  \n"),
        "Events of each user, by item\nExported,today\n\n" + text("User ID, ProductId ,TIMESTAMP", '{0} , "{1}",{2}'),
        text("user_id:token\trating:float\titem_id:token\ttimestamp:float", "{0}\t5\t{1}\t{2}.0"),
        text(",time,item,user,note,,", '0,{2},{1},{0},"two\nlines, ""quoted"""'),
        text("user\titem\tnote\ttime", '{0}\t"{1}"\t"a 12" pipe\t{2}'),
        text("user,item,Date,Time", time=lambda when: datetime.fromtimestamp(when, UTC).strftime("%F,%T")),
        text(time=lambda when: round(25569 + when / 86400, 8)),
        gzip.compress(text().encode(), mtime=0),
        text(time=lambda when: when * 1000),
        text(time=lambda when: f"{when:.18e}"),
        text(time=lambda when: repr(when * 1e9)),
        text(time=lambda when: f"{when * 1000:.9E}".replace(".", ","), header="user;item;time", line="{0};{1};{2}"),
        text(time=lambda when: f'"{when:,}"'),
        text(time=lambda when: f"{when:,}".replace(",", ".")),
        text('user,item,"Price\n(EUR)",time', '{0},"{1}" ,5,{2} '),
        text("user\titem\tnote\ttime", '{0}\t{1}\t"two\nlines"\t{2}'),
        text("user\titem\tnote\ttime", '{0}\t{1}\t"a\t{2}'),
        text(time=lambda when: when * 10**9),
        text(time=lambda when: datetime.fromtimestamp(when, timezone(timedelta(hours=-5.5))).isoformat()),
        *map(
            dated, ["%FT%TZ", "%F %T.000 UTC", "%Y/%m/%d %H:%M", "%d/%m/%Y %T", "%-m/%-d/%y %-I:%M %p", "%d.%m.%Y %R"]
        ),
        *map(dated, ["%d-%b-%Y %R", "%B %d, %Y %R", "%Y%m%d%H%M%S", "%Y%m%d%H%M", "%Y%m%d%H%M.0", "%d/%m/%y %R"]),
    ],
    ids=lambda contents: repr(contents[:40]),
)
def test_as_people_save_them(contents, tmp_path):
    assert read(tmp_path, contents) == EXPECTED


def test_columns_and_separators_that_must_be_given(tmp_path):
    assert read(tmp_path, text("", "{0}::{1}::5::{2}"), "::", user="1", item="2", time="4") == EXPECTED
    with pytest.raises(ValueError, match="line 1: the time is missing"):
        read(tmp_path, "a,x,\na,y,1\n", user="1", item="2", time="3")
    assert read(tmp_path, "user  item time\n1   a  5\n", " ") == {"1": [("a", 5)]}
    assert read(tmp_path, text("who,what,ts0"), user="1", item="2", time="3") == EXPECTED
    assert read(tmp_path, text("Who,item,date,time", "{0},{1},x,{2}"), user="who", time="time") == EXPECTED


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "mac-roman"])
def test_a_named_encoding(encoding, tmp_path):
    assert read(tmp_path, text().encode(encoding), options={"encoding": encoding}) == EXPECTED


@pytest.mark.parametrize("word", ["NA", "null", "N/A", "None", "<NA>", "Null", "undefined", '" na "', ""])
def test_a_word_for_no_value_is_no_user(word, tmp_path):
    contents, id = text() + f"{word},a,1704067201\n", word.strip('" ')
    with pytest.raises(ValueError, match="line 6: the user is missing; --skip-missing-users"):
        read(tmp_path, contents)
    assert read(tmp_path, contents, options={"skip_missing_users": True}) == EXPECTED
    both = {"skip_missing_users": True, "keep_na_ids": True}
    assert read(tmp_path, contents, options=both) == EXPECTED | ({id: [("a", 1704067201)]} if id else {})


def test_names_and_items_that_look_like_no_value(tmp_path):
    assert read(tmp_path, "user,item,time\nNan,a,1\nNa,a,2\n").keys() == {"Nan", "Na"}
    with pytest.warns(UserWarning, match="line 2: 'NA' is taken as an item's id"):
        assert read(tmp_path, "user,item,time\n1,NA,1\n") == {"1": [("NA", 1)]}
    assert read(tmp_path, "user,item,time\n1,null,1\n", options={"keep_na_ids": True}) == {"1": [("null", 1)]}


@pytest.mark.parametrize("ids", [("500", "500.0"), ("é", "e\u0301"), ("Tea", "tea")])
def test_two_spellings_stay_two_ids_with_a_warning(ids, tmp_path):
    with pytest.warns(UserWarning, match="are two users"):
        assert read(tmp_path, "user,item,time\n{},a,1\n{},a,2\n".format(*ids)).keys() == {*ids}


def test_times_that_a_spreadsheet_has_rounded_draw_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="seem to have lost digits, so 1 events tie"):
        events = read(tmp_path, "user,item,time\n1,a,1.70669E+12\n1,b,1.70669E+12\n1,c,1.7e+12\n")
    assert events == {"1": [("c", 1700000000), ("a", 1706690000), ("b", 1706690000)]}


@pytest.mark.parametrize(
    ("known", "given"),
    [("500.0", 500), ("500", "500.0"), ("500", "5e2"), ("0500", 500), ("Ab c", "aBC"), ("=x", "'=x"), ("é", "e\u0301")],
)
def test_a_failed_look_up_names_a_near_spelling(known, given):
    with pytest.raises(ValueError, match=f"have none; did you mean '{known}'\\?$"):
        Ids("user", ["50", "5000", "500.5", known]).number_of(given)


@pytest.mark.parametrize("folder", ["user=9", "time=20240101", "date=2024-01-31"])
def test_a_hive_folder_gives_only_what_its_file_lacks(folder, tmp_path):
    def parquet(columns):
        duckdb.sql(f"SELECT {columns}").write_parquet(str(tmp_path / "p"))
        return (tmp_path / "p").read_bytes()

    assert read(tmp_path / folder, parquet("1 AS user, 2 AS item, 3 AS time")) == {"1": [("2", 3)]}
    assert read(tmp_path / "user=a%20b", parquet("2 AS item, 3 AS time")) == {"a b": [("2", 3)]}


@pytest.mark.parametrize(
    "time", ["t", "t::DOUBLE", "t * 1e9::DOUBLE", "to_timestamp(t)", "make_timestamp(t * 1000000)"]
)
def test_parquet(time, tmp_path):
    values = ", ".join(f"('{user}', '{item}', {when}::BIGINT)" for user, item, when in ROWS)
    duckdb.sql(f"SELECT u AS user, i AS item, {time} AS time FROM (VALUES {values}) v(u, i, t)").write_parquet(
        str(tmp_path / "p")
    )
    assert read(tmp_path, (tmp_path / "p").read_bytes()) == EXPECTED


def test_fractions_of_a_second_order_events(tmp_path):
    assert read(tmp_path, "user,item,time\n1,a,5.25\n1,b,5.125\n") == {"1": [("b", 5), ("a", 5)]}


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "has no events"),
        ("user,item,time\n", "has no events"),
        (
            "title\n" + text("user,thing,time"),
            "line 2: there is no item column among 'user', 'thing', 'time'; name it with --item",
        ),
        (text("user,item,ts,date"), "line 1: the time column could be any of 'ts', 'date'"),
        (text("", "{0}::{1}::{2}"), "give the separator with --sep"),
        (text() + "\n1,2\n", "line 7: it has 2 fields, where others have 3"),
        (text() + "1,a,b,5\n", "line 6: it has 4 fields"),
        (text() + '1,"a,5\n2,b,6\n', "line 6: its quotes are broken"),
        (text() + ",a,5\n", "line 6: the user is missing"),
        (text() + "1,NULL,5\n", "line 6: the item is missing"),
        (text() + "1.23457E+11,a,5\n", "line 6: the id .* has lost digits"),
        ('user,item,note,time\na,x,"big,1\na,y,12",3\n', "line 2: its quotes are broken: one swallows"),
        ("a,x,1\n" + text(), "line 1: it looks like an event"),
        ("user,item,time\n1,a,24-01-31\n1,b,24-02-01\n", "line 2: .* year could come first or last"),
        ("user,item,time\n1,a,2024-01-31\n1,b,5\n", "line 3: the time 5 is a small number"),
        ("user,item,time\n1,a,20240101\n1,b,20240102\n1,c,20241301\n", "line 4: cannot read the time"),
        (text("user,item,time,date", "{0},{1},{2},2024-01-01"), "line 2: there are a date and a time column"),
        (text() + "1,a,soon\n", "line 6: cannot read the time 'soon'"),
        (text() + "1,a,1e300\n", "line 6: cannot read the time '1e300"),
        (text() + "1,a,inf\n", "line 6: cannot read the time 'inf"),
        ("user;item;time\n1;a;45,322\n1;b;45,323\n", "line 2: the time '45,322' is ambiguous"),
        (b"PK\x03\x04\x14\x00", r"is an \.xlsx"),
        (text() + "1,a,2023-02-30\n", "line 6: cannot read the time '2023-02-30': day"),
        (text() + "1,a,1706693400000\n", "line 2: the time 1706693400 is in another unit"),
        ("user,item,time\n1,a,01/01/2024\n1,b,01/02/2024\n", "line 3: the date '01/02/2024' is ambiguous"),
        ("user,item,time\n1,a,13/01/2024\n1,b,01/13/2024\n", "line 3: cannot read the time '01/13/2024'"),
        (text().encode("latin-1"), "line 3: it is not UTF-8.*--encoding"),
        (text().encode("utf-16"), "line 1: it is not UTF-8.*--encoding utf-16"),
        (text().encode("utf-16-le"), "line 1: it is not UTF-8.*--encoding"),
        (gzip.compress(text().encode(), mtime=0)[:-9], "the gzip file is damaged"),
        (b"PAR1 and no more", "cannot be read as Parquet"),
        ("x" * 2**21, "line 1: it is longer than"),
    ],
    ids=lambda value: repr(value[-30:]),
)
def test_what_is_wrong_is_named(contents, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, contents)
