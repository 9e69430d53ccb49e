"""A number or a date as a spreadsheet's format shows it, in English."""

import calendar
import datetime
import re
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import lru_cache
from typing import Any

_TOKEN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]0+|y+|m+|d+|h+|s+|.', re.IGNORECASE
)
_DIGITS = ("0", "#", "?")
# The viewer's own settings decide how these look.
_LOCAL_DATES = ("mm-dd-yy", "m/d/yy h:mm")


def shown(value: Any, number_format: str) -> str:
    """Fractions, conditions and local dates are given in a plain form."""
    sections = _sections(number_format)
    if isinstance(value, datetime.timedelta):
        hours, rest = divmod(round(value.total_seconds()), 3600)
        return f"{hours}:{rest // 60:02}" + f":{rest % 60:02}" * ("s" in number_format.lower())
    if isinstance(value, datetime.date | datetime.time):
        is_local = number_format in _LOCAL_DATES
        return str(value).removesuffix(" 00:00:00") if is_local else _date(value, sections[0])
    place = 1 if value < 0 < len(sections) - 1 else 2 if value == 0 < len(sections) - 2 else 0
    if re.search(r"\[[<>=]|[?#]/|@", number_format.split(";")[0]):
        return f"{value:.15g}"
    text = _number(Decimal(f"{abs(value):.15g}"), sections[place]).strip()
    return "-" * (value < 0 and not place and bool(re.search("[1-9]", text))) + text


@lru_cache(256)
def _sections(number_format: str) -> list[list[str]]:
    """For positive numbers, for negative ones and for zero."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format):
        sections.append([]) if token == ";" else sections[-1].append(token)
    return sections


def _literal(token: str) -> str:
    if len(token) == 1:
        return token
    currency = re.match(r"\[\$([^-\]]*)", token)
    spelled = {'"': token[1:-1], "\\": token[1], "_": " ", "*": "", "[": ""}
    return currency[1] if currency else spelled.get(token[0], token)


def _number(value: Decimal, tokens: list[str]) -> str:
    places = [k for k, token in enumerate(tokens) if token in _DIGITS]
    parts = [f"{value:f}" if t.lower() == "general" else _literal(t) for t in tokens]
    if not places:
        return "".join(parts)
    point = tokens.index(".") if "." in tokens else len(tokens)
    before, after = [k for k in places if k < point], [k for k in places if k > point]
    commas = [k for k, token in enumerate(tokens) if token == "," and k > places[0]]
    value = value.scaleb(2 * tokens.count("%") - 3 * sum(k > places[-1] for k in commas))
    for k, token in enumerate(tokens):
        if re.fullmatch(r"e[+-]0+", token, re.IGNORECASE):
            power = int(f"{value:.{len(after)}e}".partition("e")[2]) if value else 0
            value, parts[k] = value.scaleb(-power), f"E{power:+0{len(token) - 1}}"
    with localcontext(rounding=ROUND_HALF_UP):
        whole, _, fraction = f"{value:.{len(after)}f}".partition(".")
    whole = whole.lstrip("0").zfill(sum(tokens[k] == "0" for k in before))
    if any(k < places[-1] for k in commas):
        whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    for k in commas:
        parts[k] = ""
    for k in reversed(before):  # each takes one digit, and the first all that are left
        whole, parts[k] = ("", whole) if k == before[0] else (whole[:-1], whole[-1:])
    if not before:
        parts[point] = whole + "."
    fraction = fraction.rstrip("0").ljust(sum(tokens[k] == "0" for k in after), "0")
    for number, k in enumerate(after):
        parts[k] = fraction[number : number + 1]
    return "".join(parts)


def _date(value: datetime.date | datetime.time, tokens: list[str]) -> str:
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date(1900, 1, 1), value)
    moment = datetime.datetime.fromisoformat(value.isoformat())
    codes = [token.lower() for token in tokens]
    units = [(k, code[0]) for k, code in enumerate(codes) if re.fullmatch("y+|m+|d+|h+|s+", code)]
    order = "".join(unit for _, unit in units)
    minutes = {units[m.start()][0] for m in re.finditer("(?<=h)m|m(?=s)", order)}
    hour = (moment.hour - 1) % 12 + 1 if {"am/pm", "a/p"} & {*codes} else moment.hour
    numbers = {"m": moment.month, "d": moment.day, "h": hour, "s": moment.second}
    names = {"m": calendar.month_name[moment.month], "d": calendar.day_name[moment.weekday()]}
    decimals, parts = iter(f"{moment.microsecond:06}"), []
    for k, (token, code) in enumerate(zip(tokens, codes, strict=True)):
        if code in ("am/pm", "a/p"):
            parts.append(token.split("/")[moment.hour >= 12])
        elif k not in dict(units):
            parts.append(next(decimals, "0") if token == "0" else _literal(token))
        elif code[0] == "y":
            parts.append(str(moment.year)[-4 if len(code) > 2 else -2 :])
        elif code[0] in names and len(code) > 2:
            parts.append(names[code[0]][: {3: 3, 5: 1}.get(len(code))])
        else:
            parts.append(f"{moment.minute if k in minutes else numbers[code[0]]:0{len(code)}}")
    return "".join(parts).strip()
