"""A prompt's subject, where a row does not give it."""

import re

_OPENERS = frozenset(
    """
    a an the what which who whom whose where when why how in on at to by from for with of is was
    are were do does did has have can name tell list give people during
""".split()
)
_JOINERS = r"(?:of|the|de|del|della|der|van|von|da|di|du|la|le|and|&|on|for|in|a|to)"
_WORD = re.compile(r"[^\s?!,;:]+")
_QUOTED = re.compile(r'["“]([^"”]+)["”]')


def subject_in(prompt: str) -> str:
    """What stands in quotes, or else its one name. Raises where that is not clear."""
    names = _QUOTED.findall(prompt) or _names(prompt)
    if len(names) != 1:
        found = f"it may be {' or '.join(map(repr, names[:3]))}" if names else "it has no name"
        raise ValueError(f"the subject is not clear from the prompt, as {found}; add a subject")
    return str(names[0])


def _names(prompt: str) -> list[str]:
    """Runs of capitalised words and numbers, with any small words between them."""
    runs: list[list[int]] = []
    for k, word in enumerate(_WORD.finditer(prompt)):
        is_marked = any(each.isupper() or each.isdigit() for each in word[0])
        if not is_marked or (k == 0 and word[0].casefold().partition("'")[0] in _OPENERS):
            continue
        between = prompt[runs[-1][1] : word.start()] if runs else "?"
        if re.fullmatch(rf"[,:]? (?:{_JOINERS} ){{0,2}}", between):
            runs[-1][1] = word.end()
        else:
            runs.append([*word.span()])
    return [re.sub(r"['’]s?$", "", prompt[start:end]) for start, end in runs]
