"""Open turns that this worker wrote last, kept to save loading them. A copy is used only if its revision is current."""

from collections import OrderedDict
from collections.abc import Iterable

from toolfleet_contracts.input_limits import MIB
from toolfleet_workers.ledger.turns import Locked
from toolfleet_workers.lifecycle.records import TurnRecord

_BYTES_PER_TURN, _BYTES_PER_CALL = 3000, 3000


class TurnCache:
    def __init__(self, concurrency: int = 0) -> None:
        self._room = 48 * MIB + 2 * _BYTES_PER_CALL * concurrency
        self._turns: OrderedDict[str, tuple[TurnRecord, int]] = OrderedDict()
        self._size = 0

    def as_left(self, identities: Iterable[str]) -> list[Locked]:
        """Returns what locking those of the turns that it has would give, if no other worker has changed them."""
        kept = [self._turns[identity][0] for identity in identities if identity in self._turns]
        return [Locked(turn.identity, turn.revision, turn.weight) for turn in kept]

    def take(self, identity: str, revision: int) -> TurnRecord | None:
        """Removes and returns the turn, so that a transaction that fails leaves no changed copy behind."""
        turn, size = self._turns.pop(identity, (None, 0))
        self._size -= size
        return turn if turn and turn.revision == revision else None

    def put(self, turn: TurnRecord) -> None:
        """Keeps a turn. Call it while the record still lists its last transaction's changes."""
        if (kept := self._turns.get(turn.identity)) and kept[0].revision > turn.revision:
            return  # a transaction that overlapped has changed it since
        if turn.size:
            turn.size += sum(len(call.output or "") for call in turn.new_results)
        else:
            turn.size = _BYTES_PER_TURN + sum(
                _BYTES_PER_CALL + 3 * len(c.arguments or "") + len(c.output or "") for c in turn.calls
            )
        size = turn.size
        self.take(turn.identity, turn.revision)
        self._turns[turn.identity] = (turn, size)
        self._size += size
        while self._size > self._room and len(self._turns) > 1:
            self._size -= self._turns.popitem(last=False)[1][1]
