"""Ranking tools for a request in plain words, with SQLite's full-text index: BM25 over stemmed words."""

import re
import sqlite3
import threading
import weakref
from collections.abc import Sequence

from toolfleet_contracts import ToolSpec
from toolfleet_contracts.formats.declarations import subschemas

#: Words, split at `_` and at a capital. Scripts that have no spaces are taken a character at a time.
_WORD = re.compile(r"[\u2e80-\ud7ff]|[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z\u2e80-\ud7ff]+|\d+")
_FILLER_WORDS = (
    "a about an and any are as at be by can could do does for from have how i in is it me much my of on or our please "
    "that the their there this to want was we what when where which who will with would you your"
)
_FILLERS = frozenset(_FILLER_WORDS.split())
_MOST_WORDS, _LONGEST_QUERY = 64, 4000
#: What a word counts for in a tool's name, its tags, its description and its parameters.
_RANKED = "SELECT rowid FROM tools WHERE tools MATCH ? ORDER BY bm25(tools, 4, 3, 2, 0.5), rowid"


class ToolIndex:
    """Any thread may use it."""

    def __init__(self, tools: Sequence[ToolSpec]) -> None:
        self._names = [tool.name for tool in tools]
        self._lock = threading.Lock()
        self._index = index = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, index.close)
        index.execute("CREATE VIRTUAL TABLE tools USING fts5(name, tags, about, parameters, tokenize=porter)")
        rows = ([" ".join(_WORD.findall(text)) for text in _texts(tool)] for tool in tools)
        index.executemany("INSERT INTO tools VALUES (?, ?, ?, ?)", rows)

    def ranked(self, query: str) -> list[str]:
        """Returns the names of the tools that share a word with the query, the best match first."""
        words = list(dict.fromkeys(word.lower() for word in _WORD.findall(query[:_LONGEST_QUERY])))
        if not (words := [word for word in words if word not in _FILLERS][:_MOST_WORDS]):
            return []
        with self._lock:
            rows = self._index.execute(_RANKED, [" OR ".join(f'"{word}"' for word in words)]).fetchall()
        return [self._names[row - 1] for (row,) in rows]


def _texts(tool: ToolSpec) -> tuple[str, str, str, str]:
    parts = []
    for node in subschemas(tool.parameters):
        parts += [*node.get("properties", ()), node.get("description", ""), *node.get("enum", ())[:20]]
    return tool.name, " ".join(tool.tags), tool.description, " ".join(part for part in parts if isinstance(part, str))
