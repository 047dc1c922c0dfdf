"""Mutates JSON as a tree, so that most inputs get past the JSON parser and reach ours."""

import json
import random
from collections import defaultdict

_ODD = [
    None, True, False, 0, 1, -1, 2**63, 10**30, 0.5, float("nan"), float("inf"), "", " ", "{}", "{", "null", '"{}"',
    "\x00", "\ud83d", "\ude00", "é😀", '{"a":1e999}', '{"a":1,"a":2}', "length", "stop", [], [None], [[]], [{}], {},
]  # fmt: skip


def slots(root):
    """Each container below `root` with each of its keys or indexes."""
    found, waiting = [], [root]
    while waiting:
        owner = waiting.pop()
        for key in owner if isinstance(owner, dict) else range(len(owner)):
            found.append((owner, key))
            if isinstance(owner[key], dict | list):
                waiting.append(owner[key])
    return found


class TreeMutator:
    """Takes its vocabulary from the seeds. `mutate_bytes` is libFuzzer's own mutation."""

    def __init__(self, seeds, mutate_bytes, share_of_bytes):
        self._mutate_bytes = mutate_bytes
        self._share_of_bytes = share_of_bytes
        values, neighbours = defaultdict(set), defaultdict(set)
        for seed in seeds:
            for owner, key in slots(_boxed(seed) or []):
                if len(text := json.dumps(owner[key])) < 600:
                    values[_name(key)].add(text)
                if isinstance(owner, dict):
                    neighbours[key].update(owner)
        self._values = {name: sorted(texts) for name, texts in values.items()}
        self._neighbours = {name: sorted(others) for name, others in neighbours.items()}
        self._names = sorted(self._values)

    def __call__(self, data, max_size, seed):
        chance = random.Random(seed)
        if (box := _boxed(data)) is None or chance.random() < self._share_of_bytes:
            return self._mutate_bytes(data, max_size)
        self._change(*chance.choice(slots(box)), chance)
        changed = json.dumps(box[0], separators=(",", ":")).encode() if box else data
        return changed if len(changed) <= max_size else data

    def _change(self, owner, key, chance):
        value = owner[key]
        match chance.randrange(8), value:
            case 0, _:
                del owner[key]
            case 1, _:
                owner[key] = chance.choice(_ODD)
            case 2 | 3 | 4, dict():
                near = self._neighbours.get(chance.choice([*value, ""])) if chance.random() < 0.7 else None
                name = chance.choice(near or self._names)
                value[name] = self._known(name, chance)
            case 2 | 3, [_, *_]:
                value.insert(chance.randint(0, len(value)), chance.choice(value))
            case 4, [_, *_]:
                value.insert(chance.randrange(len(value)), value.pop(chance.randrange(len(value))))
            case 5, list():
                del value[chance.randint(0, len(value)) :]
            case 2 | 3, str():
                raw = value.encode(errors="surrogatepass")
                owner[key] = self._mutate_bytes(raw, len(raw) + 32).decode(errors="replace")
            case 4, str():
                owner[key] = value[: chance.randint(0, len(value))] + chance.choice(["", value])
            case 6, _:
                owner[key] = chance.choice(
                    [[value], json.dumps(value), self._known(chance.choice(self._names), chance)]
                )
            case _:
                owner[key] = self._known(_name(key), chance)

    def _known(self, name, chance):
        return json.loads(chance.choice(self._values[name])) if name in self._values else chance.choice(_ODD)


def _name(key):
    return key if isinstance(key, str) else "[]"


def _boxed(data):
    try:
        return [json.loads(data)] if data.count(b"[") + data.count(b"{") < 800 else None
    except (ValueError, RecursionError):
        return None
