"""Amounts that are equal in other units, such as two weeks and 14 days."""

from decimal import Decimal

from stanchion.audit.hallucination.checking.quantities import number_key

_DAY = 24 * 60
# By what they measure. A month is 30 days, as in a contract, and a year is also twelve of them.
_SIZES = {
    "minutes": {
        **{"minute": 1, "hour": 60, "day": _DAY, "week": 7 * _DAY, "fortnight": 14 * _DAY},
        **{"month": 30 * _DAY, "year": 365 * _DAY},
    },
    "months": {"month": 1, "year": 12, "decade": 120},
    "mm": {
        **{"mm": 1, "cm": 10, "km": 10**6},
        **{
            prefix + metre: size
            for prefix, size in {"milli": 1, "centi": 10, "": 1000, "kilo": 10**6}.items()
            for metre in ("metre", "meter")
        },
    },
    "mg": {"mg": 1, "milligram": 1, "g": 1000, "gram": 1000, "kg": 10**6, "kilogram": 10**6},
    "ml": {"ml": 1, "millilitre": 1, "milliliter": 1, "litre": 1000, "liter": 1000},
}
UNITS = frozenset(unit + s for sizes in _SIZES.values() for unit in sizes for s in ("", "s"))


def amounts(key: str, unit: str) -> tuple[str, ...]:
    """Keys that start with =, from that of a number. Terms that share one say the same."""
    if not key.startswith("#") or ":" in key:
        return ()
    number, unit = Decimal(key[1:]), unit.removesuffix("s")
    return tuple(
        f"={number_key(number * sizes[unit])} {base}"
        for base, sizes in _SIZES.items()
        if unit in sizes
    )
