"""Saying why the broker or Redis cannot be used. An error's own text is never shown, since it may quote a URL."""

import logging
import re
from typing import NamedTuple

log = logging.getLogger("toolfleet.broker")


class Cause(NamedTuple):
    text: str
    #: What to do about it. `{url}` stands for the setting that holds the server's URL.
    mend: str


NOT_PRIMARY = Cause(
    "Redis is a read-only replica, or cut off from its replicas",
    "Point {url} at a name that follows the primary, or at its Sentinels with sentinel://.",
)
_RIGHTS = "Give the user in {url} the rights that docs/deployment.md lists."
#: Patterns for an error's class and text. The first that matches decides, and `{0}` is its group.
_CAUSES = {
    r"read only replica|instance state changed|MASTERDOWN|MasterDownError|NOREPLICAS": NOT_PRIMARY,
    r"OutOfMemoryError|OOM command": Cause(
        "Redis is full: it has reached its maxmemory", "Raise maxmemory, or delete keys that are not needed."
    ),
    r"MISCONF": Cause("Redis takes no writes, since it cannot save to its disk", "Give it room, or turn saving off."),
    r"no permissions to run the '([a-z|]+)' command": Cause("the Redis user may not run {0}", _RIGHTS),
    r"EXEC without MULTI": Cause("the Redis user may not run multi", _RIGHTS),
    r"[Nn]o permissions to access .*(key|channel)": Cause(
        "the Redis user may not use one of the fleet's {0}s", _RIGHTS
    ),
    r"NoPermissionError|user executing the script|ACL failure": Cause("the Redis user lacks a right", _RIGHTS),
    r"CERTIFICATE_VERIFY_FAILED": Cause(
        "its certificate is not trusted, or is for another host",
        "Check the host in {url}. For a private authority, set SSL_CERT_FILE.",
    ),
    r"^FileNotFoundError": Cause("a file for TLS is missing", "Check the ssl_ options in {url}."),
    r"MasterNotFoundError.*AuthenticationError": Cause(
        "the Sentinels refused the login", "Check sentinel_username and sentinel_password in {url}."
    ),
    r"MasterNotFoundError": Cause(
        "no Sentinel names a primary", "Unless a failover is under way, check the hosts and master_name in {url}."
    ),
    r"AuthenticationError|AccessRefused.*Login": Cause(
        "the login was refused", "Check the user and the password in {url}."
    ),
    r"unknown command .?HELLO|NOPROTO": Cause("the server does not speak RESP3", "Set protocol=2 in {url}."),
    r"MovedError|ClusterCrossSlotError|ClusterDownError|in cluster mode": Cause(
        "Redis Cluster is not supported", "Point {url} at a single primary, or at its Sentinels."
    ),
    r"^(AccessRefused|NotAllowed|ResponseError)": Cause(
        "{0}", "Check the database or virtual host in {url}, and what its user may do there."
    ),
}


def cause_of(error: BaseException) -> Cause:
    """Libraries wrap each other's errors, so this also reads those that led to `error`."""
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    # redis-py puts the command that failed in a pipeline, with the start of its data, before the server's words.
    told = "\n".join(f"{type(each).__name__} {str(each).rpartition('caused error: ')[2]}" for each in chain)
    for pattern, cause in _CAUSES.items():
        if found := re.search(pattern, told, re.MULTILINE):
            return cause._replace(text=cause.text.format(*found.groups()))
    return Cause(type(error).__name__, "Start the server, or correct the host and the port in {url}.")


class Trouble:
    """Whether one use of a server is failing. Each cause is logged once, however often it is met, until that ends.

    action: what cannot be done, such as "publish to redis://host".
    """

    def __init__(self, action: str) -> None:
        self._action = action
        self._logged: set[str] = set()
        #: Why the last try failed, or None if it succeeded.
        self.cause: str | None = None

    def failed(self, error: BaseException) -> None:
        self.cause = cause = cause_of(error).text
        if cause not in self._logged:
            self._logged.add(cause)
            log.warning("Cannot %s (%s)", self._action, cause)

    def succeeded(self) -> None:
        if self.cause:
            self.cause = None
            self._logged.clear()
            log.info("Can %s again.", self._action)
