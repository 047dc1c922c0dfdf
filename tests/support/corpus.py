"""Real tool calls, kept outside the repository."""

import json
import os
from pathlib import Path

import pytest

FOLDER = Path(os.environ.get("CORPUS_FOLDER") or Path(__file__).parents[3] / "shared" / "corpus")


def corpus_path(name):
    if not (FOLDER / name).exists():
        pytest.skip(f"the corpus file {name} is absent; set CORPUS_FOLDER to the folder that holds it")
    return FOLDER / name


def corpus_lines(name):
    with open(corpus_path(name), encoding="utf-8") as file:
        return [json.loads(line) for line in file]
