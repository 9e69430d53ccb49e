"""The facts and the text of the experiment."""

import re
from dataclasses import dataclass

import torch

from stanchion.common.files.tables import read_table
from stanchion.common.lm.loading import load_model
from stanchion.common.lm.local import generate
from stanchion.common.lm.messages import Sampling
from stanchion.experiments._outcome import Setup
from stanchion.repair.editing import Fact, read_facts

EDITS = 2000  # the defaults were chosen on the facts from the 7,901st on, which these do not reach
_CAPITALS = (
    "France Paris, Japan Tokyo, Italy Rome, Egypt Cairo, Spain Madrid, Russia Moscow, Peru Lima, "
    "Germany Berlin, China Beijing, Greece Athens, Cuba Havana, Norway Oslo, Kenya Nairobi, "
    "Ireland Dublin, Austria Vienna, Thailand Bangkok, Poland Warsaw, Portugal Lisbon, "
    "Iraq Baghdad, Sweden Stockholm"
)


@dataclass(frozen=True)
class Data:
    facts: list[Fact]
    statistics_text: list[str]
    held_out_text: list[str]


def load(setup: Setup) -> Data:
    by_prompt: dict[str, dict[str, object]] = {}
    for _, fields in read_table(setup.find("counterfact"), ["prompt"]):
        by_prompt.setdefault(fields["prompt"], fields)
    facts = read_facts(list(by_prompt.values())[:EDITS])
    if len(facts) < EDITS:
        raise ValueError(f"counterfact must have {EDITS:,} prompts, got {len(facts):,}")
    articles = [
        fields for _, fields in read_table(setup.find("wikitext2_valid"), ["split", "text"])
    ]
    statistics, held_out = (
        [_as_prose(article["text"]) for article in articles if article["split"] == split]
        for split in ("stats", "ppl")
    )
    # The start of each, so that the perplexity's budget reaches all of them.
    held_out = [article[:4500] for article in held_out]
    return Data(facts, statistics, held_out)


def make_up(model_name: str) -> Data:
    """Capitals that are swapped around, and text that the model itself writes."""
    pairs = [pair.split() for pair in _CAPITALS.split(", ")]
    edited, spared = pairs[:16], pairs[16:]
    facts = [
        Fact(
            f"The capital of {country} is the city of",
            country,
            edited[k - 1][1],
            target_true=capital,
            paraphrases=(f"The government of {country} meets in",),
            neighbors=tuple((f"The capital of {c} is the city of", city) for c, city in spared),
        )
        for k, (country, capital) in enumerate(edited)
    ]
    model, tokenizer = load_model(model_name, device="cpu")
    start = torch.full((48, 1), tokenizer.bos_token_id)
    written = generate(
        model,
        Sampling(temperature=1, max_tokens=64),
        input_ids=start,
        attention_mask=torch.ones_like(start),
        min_new_tokens=64,
        pad_token_id=tokenizer.eos_token_id,
    )
    texts = tokenizer.batch_decode(written, skip_special_tokens=True)
    return Data(facts, texts[3:], texts[:3])


def _as_prose(text: str) -> str:
    """Undoes WikiText's word-level spelling."""
    text = re.sub(r" @(.)@ ", r"\1", text.replace(" <unk>", ""))
    text = re.sub(r"(?m)^ =.*= $", "", text)
    text = re.sub(r'" (.*?) "', r'"\1"', text)
    text = re.sub(r" ([,.;:!?%)\]]|'s\b)", r"\1", text)
    return re.sub(r"([(\[$]) ", r"\1", text)
