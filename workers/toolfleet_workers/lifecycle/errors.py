"""What an exception from a handler means for its call, and for the limits that the call runs under."""

from collections.abc import Sequence

from toolfleet_workers.lifecycle import problems
from toolfleet_workers.lifecycle.attempts import AttemptOutcome, AttemptResult
from toolfleet_workers.tools.limit import Limit
from toolfleet_workers.tools.options import Options
from toolfleet_workers.tools.signals import Retry, lineage


def classify(ancestors: Sequence[str], options: Options, is_connection_error: bool) -> AttemptResult:
    """Returns the result for an exception that is neither a `ToolError` nor a `Retry`.

    ancestors: the qualified names of its class and that class's bases, nearest first.
    """
    name = ancestors[0].rpartition(".")[2]
    # Where `retry_on` and `fail_on` both name an ancestor of the exception, the nearer one decides.
    retried, failed = ({lineage(kind)[0] for kind in kinds} for kinds in (options.retry_on, options.fail_on))
    for ancestor in ancestors:
        if ancestor in failed:
            return AttemptResult(AttemptOutcome.FAILED, problems.GAVE_UP, error=name)
        if ancestor in retried:
            return AttemptResult(AttemptOutcome.RETRY, problems.BUSY, error=name)
    problem = problems.UNREACHABLE if is_connection_error else problems.CRASHED
    return AttemptResult(AttemptOutcome.RAISED, problem, transient=is_connection_error, error=name)


def pauses(retry: Retry, limits: Sequence[tuple[Limit, str]]) -> dict[str, float]:
    """Returns the seconds for which `Retry(after=)` pauses each of the call's limits, by the name of its count.

    Unless it names a limit, it pauses the narrowest, so that one tenant's 429 does not hold up the others.
    """
    if not retry.after or not limits:
        return {}
    if retry.limit:
        return {name: retry.after for limit, name in limits if limit.name == retry.limit.name}
    scope = {name: (limit.narrow, bool(limit.per)) for limit, name in limits}
    return {name: retry.after for name in scope if scope[name] == max(scope.values())}
