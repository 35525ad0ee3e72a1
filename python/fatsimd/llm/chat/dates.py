"""The date that a template writes, the same in every locale and on every platform, unlike C's strftime."""

import datetime
import re

from fatsimd._errors import ArgumentError

_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_MONTHS = "January February March April May June July August September October November December"
_PORTABLE = "mdjuwHIMS"  # the directives that are plain numbers, and the same in every C library
_COMPOSITES = {"F": "%Y-%m-%d", "D": "%m/%d/%y", "T": "%H:%M:%S", "R": "%H:%M", "h": "%b"}
_COMPOSITES |= {"x": "%D", "X": "%T", "c": "%a %b %e %T %Y"}


def checked_moment(date: object) -> datetime.datetime:
    """A day means its midnight. So does None, for today: a prompt then stays the same all day."""
    try:
        value = datetime.datetime.fromisoformat(date) if isinstance(date, str) else date
    except ValueError:
        value = date
    if value is None:
        value = datetime.date.today()
    if isinstance(value, datetime.datetime):
        return value
    if isinstance(value, datetime.date):
        return datetime.datetime(value.year, value.month, value.day)
    raise ArgumentError(f"the date is {date!r:.40}; write it as YYYY-MM-DD")


def strftime(moment: datetime.datetime, format: str) -> str:
    """As glibc's strftime in the C locale. An unknown directive stays as it is written."""
    day, month = _DAYS.split()[moment.weekday()], _MONTHS.split()[moment.month - 1]
    fields = {
        "A": day,
        "a": day[:3],
        "B": month,
        "b": month[:3],
        "Y": f"{moment.year}",
        "y": f"{moment.year % 100:02}",
        "e": f"{moment.day:2}",
        "p": "AM" if moment.hour < 12 else "PM",
        "Z": "",
        "z": "",
        "%": "%",
    } | {letter: moment.strftime(f"%{letter}") for letter in _PORTABLE}

    def field(match: re.Match[str]) -> str:
        if match[2] in _COMPOSITES:
            return strftime(moment, _COMPOSITES[match[2]])
        text = fields.get(match[2], match[0])
        return str(int(text)) if match[1] and text.strip().isdigit() else text

    return re.sub("%(-?)(.)", field, format[:200])
