"""Times as people write them, as nanoseconds since 1970. What one alone leaves open, the rest of its column settles."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from plait.rec._numbers import parse_numbers

SECOND = 10**9

_SHORTENED = re.compile(r"[0-9]([.,][0-9]{1,5})?[eE]\+?(0?9|1[0-9])")
_COMPACT = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])([0-5]\d){1,2})?")
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?!\d)(.*)")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)(?!\d)(.*)")
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_DAY_NAMED = re.compile(
    r"(?P<day>\d\d?)[- ](?P<month>[a-z]{3,9})\.?[-, ]+(?P<year>\d{4}|\d\d)(?!\d)(?P<clock>.*)", re.I
)
_NAMED_DAY = re.compile(r"(?P<month>[a-z]{3,9})\.? (?P<day>\d\d?),? (?P<year>\d{4})(?P<clock>.*)", re.I)
_CLOCK = re.compile(
    r"[T, ]*(?:([01]?\d|2[0-3]):(\d\d)(?::(\d\d)(?:[.,](\d+))?)?\s*([ap]m)?)?"
    r"\s*(?:Z|UTC|GMT)?(?:([-+])([01]\d):?([0-5]\d)?)?",
    re.I,
)
# Spreadsheets count days from the end of 1899. These are the years 1982 to 2064.
_SERIAL_DAYS, _SERIAL_1970 = (30_000, 60_000), 25_569
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

Where = Callable[[str], str]


def _moment(year: str, month: int | str, day: str, clock: str) -> int:
    parts = _CLOCK.fullmatch(clock)
    if not parts:
        raise ValueError("its time of day is of no known form")
    hour, minute, second, fraction, half, sign, zone_hours, zone_minutes = parts.groups("")
    hours = int(hour or 0) % 12 + 12 * (half.lower() == "pm") if half else int(hour or 0)
    full_year = int(year) if len(year) == 4 else 1969 + (int(year) - 69) % 100
    moment = datetime(full_year, int(month), int(day), hours, int(minute or 0), int(second or 0), tzinfo=UTC)
    zone = (-1 if sign == "-" else 1) * (3600 * int(zone_hours or 0) + 60 * int(zone_minutes or 0))
    return ((moment - _EPOCH) // timedelta(seconds=1) - zone) * SECOND + int(fraction[:9].ljust(9, "0"))


def _date(text: str, day_first: bool) -> int:
    if match := _YEAR_FIRST.fullmatch(text):
        return _moment(*match.groups())
    if match := _YEAR_LAST.fullmatch(text):
        first, _, second, year, clock = match.groups()
        return _moment(year, second, first, clock) if day_first else _moment(year, first, second, clock)
    if match := _DAY_NAMED.fullmatch(text) or _NAMED_DAY.fullmatch(text):
        for number, name in enumerate(_MONTHS, 1):
            if name.startswith(match["month"].lower()):
                return _moment(match["year"], number, match["day"], match["clock"])
    with suppress(ValueError):
        moment = datetime.fromisoformat(f"{text[:8]}T{text[8:]}" if len(text) in (12, 14) and text.isdigit() else text)
        return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1) * 1000
    raise ValueError("write times as seconds since 1970, or as 2024-01-31 18:30:00")


def _ambiguous(text: str, where: Where, reason: str) -> ValueError:
    return ValueError(f"{where(text)}: the date {text!r} is ambiguous, as {reason}; write dates as 2024-01-31")


def day_comes_first(texts: Mapping[str, object], where: Where, earlier: bool | None) -> bool | None:
    """None if the texts neither say nor need it. What they leave open follows `earlier` files."""
    dates = [match for text in texts if (match := _YEAR_LAST.fullmatch(text))]
    if not dates:
        return earlier
    if earlier is None and all(
        len(date[1]) == len(date[4]) == 2 and int(date[3]) <= 12 and int(date[4]) <= 31 for date in dates
    ):
        firsts, lasts = ({date[part] for date in dates} for part in (1, 4))
        if dates[0][2] == "-" or len(firsts) < len(lasts):
            raise _ambiguous(dates[0][0], where, "its year could come first or last")
    if any(int(date[1]) > 12 for date in dates) or all(date[2] == "." for date in dates):
        return True
    if any(int(date[3]) > 12 for date in dates):
        return False
    for date in dates:
        if earlier is None and int(date[1]) != int(date[3]):
            raise _ambiguous(date[0], where, "no day in the file is above 12")
    return earlier


def _unit_of(numbers: Mapping[str, Decimal], where: Where) -> int:
    """Seconds up to the year 5138; larger numbers count thousandths, and so on."""
    largest = max(numbers, key=lambda text: abs(numbers[text]))
    unit = SECOND
    while abs(numbers[largest]) * unit >= 10**11 * SECOND and unit > 1:
        unit //= 1000
    for text, value in numbers.items() if unit < SECOND else ():
        if 10**8 <= value < 10**7 * SECOND // unit:
            raise ValueError(f"{where(text)}: the time {text} is in another unit than {largest} ({where(largest)})")
    return unit


def _digits(value: Decimal) -> str:
    return str(int(value) if value == int(value) else value)


def is_shortened(text: str) -> bool:
    """Whether a time since 1970 has at most six digits, as 1.70669E+12 has when a spreadsheet or %g has printed it."""
    return bool(_SHORTENED.fullmatch(text))


def parse_times(texts: Mapping[str, object], where: Where, day_first: bool) -> list[int]:
    """For each of a column's distinct texts, in order. With no zone, a time is in UTC."""
    numbers, compact_dates = parse_numbers(texts, where), {}
    if 2 * sum(bool(_COMPACT.fullmatch(_digits(value))) for value in numbers.values()) > len(numbers):
        numbers, compact_dates = {}, {text: _digits(value) for text, value in numbers.items()}
    if numbers and all(_SERIAL_DAYS[0] <= value <= _SERIAL_DAYS[1] for value in numbers.values()):
        numbers = {text: ((value - _SERIAL_1970) * 86_400).to_integral_value() for text, value in numbers.items()}
    unit = _unit_of(numbers, where) if numbers else 0
    times = []
    for text in texts:
        try:
            written = compact_dates.get(text, text)
            times.append(int(numbers[text] * unit) if text in numbers else _date(written, day_first))
        except ValueError as error:
            raise ValueError(f"{where(text)}: cannot read the time {text[:60]!r}: {error}") from None
    if 0 < len(numbers) < len(texts) and numbers[least := min(numbers, key=numbers.__getitem__)] < 10**8:
        raise ValueError(f"{where(least)}: the time {least} is a small number, while other lines have dates")
    return times
