"""Describing an exception with or without its text, which may quote arguments."""

import traceback


def class_name(error: BaseException) -> str:
    """Returns the name of its class. For an exception from a child process, that is the class that it had there."""
    lineage = getattr(error, "lineage", None) if type(error).__name__ == "RemoteError" else None
    return str(lineage[0]).rpartition(".")[2] if lineage else type(error).__qualname__


def describe(error: BaseException, with_text: bool) -> str:
    """Returns a traceback. Without the text it has only frames and classes, which cannot quote an argument."""
    if with_text:
        return "".join(traceback.format_exception(error)).rstrip()
    chain: list[BaseException] = []
    links: list[BaseException | None] = [error]
    while links and len(chain) < 10:
        if (link := links.pop()) is not None and not any(link is seen for seen in chain):
            chain.append(link)
            links.append(link.__cause__ or (None if link.__suppress_context__ else link.__context__))
            links += link.exceptions if isinstance(link, BaseExceptionGroup) else ()
    return "\n".join("".join(traceback.format_tb(link.__traceback__)) + class_name(link) for link in reversed(chain))
