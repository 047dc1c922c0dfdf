"""The Redis user that the manual describes."""

import re
import secrets

from tests.support.processes import ROOT


def documented_rights(fleet):
    (rule,) = re.findall(r"ACL SETUSER shop on >PASSWORD\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)
    return rule.replace("shop", fleet).split()


def user_with(server, rights):
    """Makes a user, and returns its URL."""
    name = secrets.token_hex(4)
    server.command("ACL", "SETUSER", name, "on", ">planted", "resetchannels", *rights)
    return server.url.replace("//", f"//{name}:planted@")
