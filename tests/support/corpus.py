"""Test data that is kept outside the repository: real tool calls, and KEDA's CRDs."""

import json
import os
from pathlib import Path

import pytest

SHARED = Path(__file__).parents[3] / "shared"


def outside_file(folder_name, name):
    """A file in ../shared/<folder_name> or the folder that <FOLDER_NAME>_FOLDER names.

    If it is missing the test is skipped, except in CI when the folder exists or was named: then it fails.
    """
    variable = f"{folder_name.upper()}_FOLDER"
    named = os.environ.get(variable)
    folder = Path(named or SHARED / folder_name)
    if not (folder / name).exists():
        required = os.environ.get("CI") and (named or folder.is_dir())
        (pytest.fail if required else pytest.skip)(f"{folder} has no {name}; set {variable} to the folder that has it")
    return folder / name


def corpus_path(name):
    return outside_file("corpus", name)


def corpus_lines(name):
    with open(corpus_path(name), encoding="utf-8") as file:
        return [json.loads(line) for line in file]
