"""Whether a text is in English, the one language on which the heads were measured."""

from functools import cache

from py3langid.langid import MODEL_FILE, LanguageIdentifier

_CHARACTERS = 400
# In the identifier's log-probabilities. Names and very short texts lean any way by less.
_MARGIN = 25


@cache
def identifier() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE)


def is_english(text: str) -> bool:
    """True also where the text is too short to tell."""
    scores = dict(identifier().rank(text[:_CHARACTERS]))
    return bool(max(scores.values()) - scores["en"] < _MARGIN)
