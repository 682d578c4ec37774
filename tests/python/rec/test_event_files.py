"""Files as people save them give the events of a clean one, or an error that names the line."""

import gzip
from datetime import UTC, datetime, timedelta, timezone

import duckdb
import pytest

from plait.rec._columns import Columns
from plait.rec._events import read_events
from plait.rec._rows import EventFile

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


def read(folder, contents, sep=None, **columns):
    path = folder / "events[1].data"
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    events = read_events(EventFile(path, Columns(**columns), sep))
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
        gzip.compress(text().encode()),
        text(time=lambda when: when * 1000),
        text(time=lambda when: when * 10**9),
        text(time=lambda when: datetime.fromtimestamp(when, timezone(timedelta(hours=-5.5))).isoformat()),
        *map(
            dated, ["%FT%TZ", "%F %T.000 UTC", "%Y/%m/%d %H:%M", "%d/%m/%Y %T", "%-m/%-d/%y %-I:%M %p", "%d.%m.%Y %R"]
        ),
        *map(dated, ["%d-%b-%Y %R", "%B %d, %Y %R", "%Y%m%d%H%M%S", "%Y%m%d%H%M", "%d/%m/%y %R"]),
    ],
    ids=lambda contents: repr(contents[:40]),
)
def test_as_people_save_them(contents, tmp_path):
    assert read(tmp_path, contents) == EXPECTED


def test_columns_and_separators_that_must_be_given(tmp_path):
    assert read(tmp_path, text("", "{0}::{1}::5::{2}"), "::", user="1", item="2", time="4") == EXPECTED
    with pytest.raises(ValueError, match="line 1: the time is missing"):
        read(tmp_path, "a,x,\na,y,1\n", user="1", item="2", time="3")
    assert read(tmp_path, text("who,what,ts0"), user="1", item="2", time="3") == EXPECTED
    assert read(tmp_path, text("Who,item,date,time", "{0},{1},x,{2}"), user="who", time="time") == EXPECTED


@pytest.mark.parametrize("time", ["t", "to_timestamp(t)", "make_timestamp(t * 1000000)"])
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
        (text() + "1,a,1.7E+09\n", "line 6: cannot read the time '1.7E"),
        (text() + "1,a,2023-02-30\n", "line 6: cannot read the time '2023-02-30': day"),
        (text() + "1,a,1706693400000\n", "line 2: the time 1706693400 is in another unit"),
        ("user,item,time\n1,a,01/01/2024\n1,b,01/02/2024\n", "line 3: the date '01/02/2024' is ambiguous"),
        ("user,item,time\n1,a,13/01/2024\n1,b,01/13/2024\n", "line 3: cannot read the time '01/13/2024'"),
        (text().encode("latin-1"), "line 3: it is not UTF-8"),
        (text().encode("utf-16"), "line 1: it is not UTF-8"),
        (gzip.compress(text().encode())[:-9], "the gzip file is damaged"),
        (b"PAR1 and no more", "cannot be read as Parquet"),
        ("x" * 2**21, "line 1: it is longer than"),
    ],
    ids=lambda value: repr(value[-30:]),
)
def test_what_is_wrong_is_named(contents, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, contents)
