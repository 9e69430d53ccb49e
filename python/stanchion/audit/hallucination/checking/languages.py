"""Whether a text is in English, the one language on which the heads were measured."""

from functools import cache

from py3langid.langid import MODEL_FILE, LanguageIdentifier

_CHARACTERS = 400
# In the identifier's log-probabilities. Names and very short texts lean any way by less.
_MARGIN = 25
_ONLY_ENGLISH = frozenset(
    """
    the and with that this from which were have they their you your it its how what when who been
    not would there about his she
""".split()
)


@cache
def identifier() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE)


def is_english(text: str) -> bool:
    """True also where the text is too short to tell."""
    words = (text := text[:_CHARACTERS])[len(text) // 2 :].lower().split()
    if 12 * sum(word in _ONLY_ENGLISH for word in words) > len(words) and text.isascii():
        return True  # which is many times quicker
    scores = dict(identifier().rank(text))
    return bool(max(scores.values()) - scores["en"] < _MARGIN)
