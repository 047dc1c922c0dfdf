"""How often a request in a user's words has the right tool among its five best matches.

The tools are those of the Berkeley Function Calling Leaderboard's sample in the corpus. `recall_requests.json` has a
request for each of a random 64 of them. The requests are model-written and model-labelled.
"""

import json
import os
import time
from pathlib import Path

from toolfleet_contracts import ToolSpec
from toolfleet_workers.tools.search import ToolIndex

CORPUS = Path(os.environ.get("CORPUS_FOLDER") or Path(__file__).parents[2] / "shared" / "corpus")


def measure(path):
    """Returns how many requests found their tool, how many there are, and the number of tools."""
    tools = {}
    for line in path.read_text(encoding="utf-8").splitlines():
        for tool in json.loads(line)["tools"]:
            tools.setdefault(tool["name"], ToolSpec(**tool))
    requests = json.loads(Path(__file__).with_name("recall_requests.json").read_text())
    index = ToolIndex(list(tools.values()))
    return sum(name in index.ranked(request)[:5] for request, name in requests.items()), len(requests), len(tools)


def report():
    began = time.monotonic()
    found, asked, tools = measure(CORPUS / "bfcl_calls.jsonl")
    print(
        f"Recall at 5 among {tools} tools: {found} of {asked}, in {time.monotonic() - began:.2f} s with the indexing."
    )
