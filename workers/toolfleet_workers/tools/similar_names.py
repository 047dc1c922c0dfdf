"""Finding the tools whose names are nearest to one that a model made up. They are only named, never run."""

import re
from collections.abc import Callable, Iterable
from itertools import islice, pairwise

_MOST_NAMED = 3
#: The share of their pairs of letters that two names must have in common, unless one contains the other.
_MIN_LIKENESS = 0.55
_NOT_LETTERS = re.compile(r"[^a-z0-9]")


class SimilarNames:
    """A name is the set of its pairs of letters, as the bits of an integer, so a comparison takes few instructions."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = []
        for name in names:
            bits = _pairs(letters := _letters(name))
            self._names.append((name, letters, bits, bits.bit_count()))

    def nearest(self, unknown: str, may_use: Callable[[str], bool]) -> list[str]:
        """The nearest names first. Those that `may_use` refuses have no effect on the answer."""
        letters = _letters(unknown)
        bits, scored = _pairs(letters), []
        count, words = bits.bit_count(), set(_NOT_LETTERS.split(unknown[:128].lower())) - {""}
        for name, its_letters, its_bits, its_count in self._names if letters else ():
            shared = (bits & its_bits).bit_count()
            likeness = 2 * shared / (count + its_count)
            # A name within another shares all of its pairs but the two at its ends.
            within = shared + 2 >= min(count, its_count) > 3 and (letters in its_letters or its_letters in letters)
            if within or its_letters in words:
                likeness += 1
            if likeness >= _MIN_LIKENESS:
                scored.append((-likeness, name))
        best = list(islice((each for each in sorted(scored) if may_use(each[1])), _MOST_NAMED))
        return [name for score, name in best if score <= 0.75 * best[0][0]]


def _letters(name: str) -> str:
    return _NOT_LETTERS.sub("", name[:128].lower())


def _pairs(letters: str) -> int:
    """The start and the end count as a letter too."""
    codes = [36, *(int(letter, 36) for letter in letters), 36]
    return sum({1 << (37 * first + second) for first, second in pairwise(codes)})
