"""Fuzzes one target in this process. libFuzzer never returns, so each target needs a process of its own."""

import json
import os
import signal
import sys
import time
import traceback
import zlib
from pathlib import Path

import atheris

from tests.fuzz.mutation import TreeMutator

#: The CPU seconds that one input may take.
_PATIENCE = 10
_SHARE_OF_BYTES = {"json": 0.02, "json text": 0.6}


class TooSlow(BaseException):
    """Not an `Exception`, so that the parsers cannot catch it."""


def _too_slow(*_):
    raise TooSlow


def _mutate_bytes(data, max_size):
    # In atheris 3.0, `atheris.Mutate` fails. This module must load after `Setup`, or it ignores a custom mutator.
    return sys.modules["atheris.core_with_libfuzzer"].Mutate(data, max_size)


def _keep(findings, name, data, error):
    """Faults are of one kind if they come from the same line. The shortest input of each kind is kept."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if isinstance(error, TooSlow | RecursionError) else f"{Path(frame.filename).stem}-{frame.lineno}"
    path = findings / f"{name}-{type(error).__name__}-{place}.input"
    if not path.exists() or len(data) < path.stat().st_size:
        path.write_bytes(data)
        report = "".join(traceback.format_exception(error, limit=-12))
        path.with_suffix(".txt").write_text(report, errors="backslashreplace")


def fuzz(name, seconds, folder):
    with atheris.instrument_imports(include=["toolfleet_contracts", "toolfleet_producers", "toolfleet_workers"]):
        from tests.fuzz.targets import TARGETS

    target, inputs = TARGETS[name], folder / "inputs" / name
    inputs.mkdir(parents=True, exist_ok=True)
    for seed in (seeds := target.encoded_seeds()):
        (inputs / f"seed-{zlib.crc32(seed):08x}").write_bytes(seed)
    counts = {"executions": 0, "reached": 0}

    def run(data):
        counts["executions"] += 1
        signal.setitimer(signal.ITIMER_VIRTUAL, _PATIENCE)
        try:
            counts["reached"] += target.run(data)
        except (Exception, TooSlow) as error:
            counts["reached"] += 1
            _keep(folder / "findings", name, data, error)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        if time.process_time() > seconds:
            print(json.dumps(counts), flush=True)
            os._exit(0)

    signal.signal(signal.SIGVTALRM, _too_slow)
    options = ["-max_len=8192", "-timeout=1200", f"-artifact_prefix={folder}/findings/{name}-"]
    share = _SHARE_OF_BYTES.get(target.takes)
    mutator = {"custom_mutator": TreeMutator(seeds, _mutate_bytes, share)} if share else {}
    atheris.Setup([sys.argv[0], *options, str(inputs)], run, **mutator)
    atheris.Fuzz()


if __name__ == "__main__":
    fuzz(sys.argv[1], float(sys.argv[2]), Path(sys.argv[3]))
