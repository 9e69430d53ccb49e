"""The user's reference texts, searched on this machine."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from stanchion.common.files.tables import is_table, read_texts, suffix_of

MAX_WORDS = 20_000_000
MAX_CHARACTERS = 2**28  # for text with few spaces
_PASSAGES, _WORDS = 5, 100


class Corpus:
    """Gives the passages nearest to a claim, by TF-IDF."""

    def __init__(self, source: str | Path | Iterable[str]) -> None:
        from sklearn.feature_extraction.text import TfidfVectorizer

        self._passages: list[str] = []
        texts = _read(Path(source)) if isinstance(source, str | Path) else ([t] for t in source)
        for words in _words_within_limits(texts):
            # They overlap, so that a sentence at the end of one is whole in the next.
            starts = range(0, max(len(words) - _WORDS // 4, bool(words)), 3 * _WORDS // 4)
            self._passages += [" ".join(words[first : first + _WORDS]) for first in starts]
        if not self._passages:
            raise ValueError("corpus must hold some text")
        self._words = TfidfVectorizer(sublinear_tf=True, token_pattern=r"\w+", dtype=np.float32)
        self._index = self._words.fit_transform(self._passages).T.tocsr()

    def __call__(self, claim: str) -> list[str]:
        scores = self._words.transform([claim]) @ self._index
        best = np.lexsort((scores.indices, -scores.data))[:_PASSAGES]
        return [self._passages[k] for k in scores.indices[best]]


def _words_within_limits(texts: Iterable[Iterable[str]]) -> Iterator[list[str]]:
    """Each text comes in lines, so that one which is too long is never held whole."""
    count = size = 0
    for lines in texts:
        held = []
        for line in filter(None, lines):
            count, size = count + len(line.split()), size + len(line)
            if count > MAX_WORDS or size > MAX_CHARACTERS:
                raise ValueError(
                    f"corpus must have at most {MAX_WORDS:,} words and {MAX_CHARACTERS:,} "
                    "characters; pass a search function instead"
                )
            held.append(line)
        yield " ".join(held).split()


def _read(path: Path) -> Iterator[Iterable[str]]:
    """A table's rows are texts of their own. The lines of plain text run on."""
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        is_hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
        if file.is_dir() or is_hidden:
            continue
        # A file that was passed over would make its claims look new.
        if not (is_table(file) or suffix_of(file) in (".txt", ".md")) and file.exists():
            raise ValueError(f"{file}: a corpus must be .txt, .md or tables; convert or remove it")
        texts = read_texts(file)
        yield from ([text] for text in texts) if is_table(file) else [texts]
