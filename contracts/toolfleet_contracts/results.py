"""What comes back for a call."""

import base64
import json
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from toolfleet_contracts.codes import NextStep
from toolfleet_contracts.states import UNDECIDED, State
from toolfleet_contracts.text import storable

Undo = Literal["done", "failed", "unknown"]

_UNDO_NOTES: dict[str, str] = {
    "done": "This call succeeded and was then undone, because its turn did not succeed as a whole.",
    "failed": "This call succeeded. Its turn did not, and undoing it failed: its effect still stands.",
    "unknown": "This call succeeded. Its turn did not, and it is not known whether undoing it worked.",
}
_DUPLICATE_NOTE = "This repeats an earlier call and was not run again."
_SAME_RESULT_NOTE = "This is that call's result."
_CONTRADICTED_NOTE = (
    "A later report contradicts this result, so it is in doubt until a person checks. Do not repeat it."
)
_TRUNCATED_NOTE = "The output was too long, so only a part of it is shown."
_CACHED_NOTE = "This is the result of an identical call that was made shortly before."


class Image(BaseModel):
    """A picture in a tool's output."""

    media_type: Literal["image/png", "image/jpeg", "image/gif", "image/webp"]
    base64: str = Field(repr=False)

    @classmethod
    def from_bytes(cls, data: bytes, media_type: str = "image/png") -> Self:
        return cls.model_validate({"media_type": media_type, "base64": base64.b64encode(data).decode()})

    @property
    def data(self) -> bytes:
        return base64.b64decode(self.base64)


class Result(BaseModel):
    call_id: str
    tool: str
    status: State
    code: str | None = None
    message: str | None = None
    next_step: NextStep | None = None
    #: The output as JSON text. If `truncated`, it has the output's shape, and lacks some of its content.
    output_json: str | None = None
    images: tuple[Image, ...] = ()
    truncated: bool = False
    duplicate: bool = False
    #: Whether it is shared with an identical read, under the tool's `cache`.
    cached: bool = False
    undo: Undo | None = None
    #: Whether the opposite was reported after this result had been given.
    contradicted: bool = False

    # For the application; `text` shows none of these to the model.
    ref: str = ""
    trace_id: str | None = None
    duration: float | None = None
    attempts: int = 0
    request_id: str | None = None

    @property
    def ok(self) -> bool:
        return self.status is State.SUCCEEDED

    @property
    def undone(self) -> bool:
        return self.undo == "done"

    @property
    def is_error(self) -> bool:
        """For providers' error flags. A call that is pending or awaits approval has not gone wrong."""
        return not (self.ok or self.status in UNDECIDED)

    @property
    def output(self) -> Any:
        return None if self.output_json is None else json.loads(self.output_json)

    def for_model(self) -> Any:
        """What the model is shown: a plain success is its output, and any other result is an object with a status."""
        notes = [
            _DUPLICATE_NOTE if self.duplicate else None,
            # A duplicate that is cancelled or undecided has its own status, not its original's result.
            _SAME_RESULT_NOTE if self.duplicate and self.status not in (State.CANCELLED, *UNDECIDED) else None,
            _CACHED_NOTE if self.cached else None,
            _TRUNCATED_NOTE if self.truncated else None,
            self.message,
            _UNDO_NOTES[self.undo] if self.undo and self.ok else None,
            _CONTRADICTED_NOTE if self.contradicted else None,
        ]
        message = " ".join(filter(None, notes))
        output = self.output
        if self.ok and not message and output is not None and not (isinstance(output, str) and not output.strip()):
            return output
        shown = {
            "status": self.status.value,
            "undone": self.undone or None,
            "code": self.code,
            "message": message or None,
            "next_step": self.next_step and self.next_step.value,
            "output": output,
        }
        return {name: value for name, value in shown.items() if value is not None}

    def text(self) -> str:
        """`for_model` as text. It is never empty, because providers refuse an empty result."""
        shown = self.for_model()
        if isinstance(shown, str):
            return storable(shown)
        return storable(json.dumps(shown, ensure_ascii=False, separators=(",", ":")))

    def to_dict(self) -> dict[str, Any]:
        """Every field as plain JSON, with `output` parsed."""
        return {**self.model_dump(mode="json", exclude={"output_json"}), "output": self.output}
