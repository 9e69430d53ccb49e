"""CLINC150's queries for the experiments that share them, and a generated stand-in."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

import numpy as np

from stanchion.common.files.fields import text_of
from stanchion.common.files.tables import read_table
from stanchion.experiments._outcome import Setup

_TOPICS = {
    "banking": ("balance", "transfer", "savings", "loan"),
    "credit_cards": ("card", "limit", "rewards", "fee"),
    "travel": ("flight", "hotel", "visa", "luggage"),
    "home": ("playlist", "calendar", "lamp", "reminder"),
}
_OPENINGS = "please", "can you", "help me", "i want to", "how do i", "let me"
_VERBS = "check", "change", "see", "find", "cancel", "update"
_ENDINGS = "", " today", " now", " again"


class Query(NamedTuple):
    text: str
    intent: str
    domain: str


def read_queries(setup: Setup) -> tuple[list[Query], list[Query]]:
    """Those to train on, and those to test on."""
    splits = defaultdict(list)
    if setup.quick:
        for domain, intents in _TOPICS.items():
            for k, (intent, *words) in enumerate(product(intents, _OPENINGS, _VERBS, _ENDINGS)):
                text = "{} {} my {intent}{}".format(*words, intent=intent)
                splits["train" if k % 7 else "val"].append(Query(text, intent, domain))
    else:
        seen = set()  # a few queries are in both splits
        for _, row in read_table(setup.find("clinc150"), ["split", *Query._fields]):
            query = Query(*(text_of(row, field) or "" for field in Query._fields))
            if query.text not in seen:
                seen.add(query.text)
                splits[text_of(row, "split") or ""].append(query)
    return splits["train"], splits["val"]


def parts_per_intent(
    queries: Iterable[Query], sizes: Iterable[int], seed: int
) -> list[list[Query]]:
    """Disjoint draws, each with its size of every intent."""
    groups, rng, ends = defaultdict(list), np.random.default_rng(seed), np.cumsum(list(sizes))
    for query in queries:
        groups[query.intent].append(query)
    parts: list[list[Query]] = [[] for _ in ends]
    for group in groups.values():
        for part, rows in zip(parts, np.split(rng.permutation(len(group)), ends), strict=False):
            part += [group[k] for k in rows]
    return parts
