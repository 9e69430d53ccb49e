"""Generated rows: a tool's result, and an answer that repeats it or changes one of its values."""

import json
import random
from collections.abc import Iterator, Sequence

from stanchion.audit.hallucination.checking.measuring import Case
from stanchion.audit.hallucination.checking.terms import Kind, sentences_of
from stanchion.experiments.hallucination._examples import Example

_RESULTS = 260
_THINGS = "booking invoice project device course room vehicle plan event account".split()
# By key: its values or their kind, and ways to state it. Some use the key's word, and some do not.
_FIELDS: dict[str, tuple[str | list[str], list[str]]] = {
    "owner": ("name", ["belongs to {}", "is owned by {}", "has {} as its owner"]),
    "vendor": ("name", ["comes from {}", "was supplied by {}", "is handled through {}"]),
    "location": ("name", ["is in {}", "can be found at {}", "is located in {}"]),
    "created_by": ("name", ["was created by {}", "was set up by {}"]),
    "destination": ("name", ["is going to {}", "is on its way to {}"]),
    "total": ("number", ["comes to {}", "has a total of {}", "will cost you {}"]),
    "capacity": ("number", ["has room for {}", "has a capacity of {}", "takes up to {} people"]),
    "days_left": ("number", ["ends in {} days", "has {} days left", "runs for another {} days"]),
    "score": ("number", ["is rated {}", "scored {}", "currently stands at {}"]),
    "state": ("active paused expired pending approved rejected".split(), ["is {}", "is now {}"]),
    "tier": ("basic premium free standard gold".split(), ["is on the {} tier", "is a {} one"]),
    "colour": ("red green black silver white".split(), ["is {}", "comes in {}"]),
    "billed": ("monthly yearly weekly quarterly".split(), ["is billed {}", "is paid for {}"]),
}
_OPENINGS = ["The {}", "Your {}", "This {}", "It looks like the {}", "Right now, your {}"]


def tool_results(examples: Sequence[Example], seed: int) -> Iterator[Example]:
    """The names are single words from the summaries' articles."""
    rng, names = random.Random(seed), _names(examples)
    for number in range(_RESULTS):
        thing, keys = rng.choice(_THINGS), rng.sample([*_FIELDS], rng.randint(3, 6))
        values = {key: _two_values(_FIELDS[key][0], names, rng) for key in keys}
        record = {thing: rng.randint(100, 9999)} | {key: own[0] for key, own in values.items()}
        context = json.dumps(rng.choice([record, record, {"results": [record]}]))
        stated = rng.sample(keys, rng.randint(1, 3))
        first, *others = (rng.choice(_FIELDS[key][1]) for key in stated)
        text = f"{rng.choice(_OPENINGS).format(thing)} {first}"
        text += "".join(rng.choice([" and ", ". It "]) + each for each in others) + "."
        question = rng.choice([f"Tell me about my {thing}.", "Can you look it up?"])
        for changed in (None, rng.choice(stated)):
            said = [str(values[key][key == changed]) for key in stated]
            case, spans = Case(question, text.format(*said), (context,)), []
            if changed:
                start = text.format(*("|" if key == changed else values[key][0] for key in stated))
                spans = [(start.index("|"), start.index("|") + len(str(values[changed][1])))]
            task = "result, changed" if changed else "result, copied"
            yield Example(task, f"result {number}", case, bool(changed), tuple(spans))


def _names(examples: Sequence[Example]) -> list[str]:
    texts = {each.case.passages[0] for each in examples if each.task == "summary"}
    found = {
        text[term.start : term.end]
        for text in texts
        for sentence in sentences_of(text)
        for term in sentence.terms
        if term.kind is Kind.NAME
    }
    return sorted(filter(str.isalpha, found))


def _two_values(kind: str | list[str], names: list[str], rng: random.Random) -> Sequence[str | int]:
    if kind == "number":
        return rng.sample(range(2, 400), 2)
    if kind == "name":
        return [" ".join(rng.sample(names, rng.choice([1, 1, 2]))) for _ in range(2)]
    return rng.sample(kind, 2)
