import os
import subprocess
import sys
import time
from pathlib import Path

from toolfleet_workers import Context, Deferred, Fleet, Limit, Retry, ToolError

fleet = Fleet("isolated")


@fleet.tool(
    isolation="process",
    env=["ALLOWED"],
    memory_mb=256,
    timeout=2,
    fail_on=LookupError,
    limits=[Limit("l", rate="99/s")],
)
def act(ctx: Context, how: str = "", folder: str = ""):
    """Act."""
    print("noise on standard output")
    ctx.request_id = "req-1"
    if how in ("spin", "abandon"):
        helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
        Path(folder, "pids").write_text(f"{os.getpid()} {helper.pid}")
        while how == "spin":
            time.time()
        os._exit(3)
    if how == "hog":
        return len(bytearray(512 * 2**20))
    if how == "die":
        os._exit(3)
    if how == "refuse":
        raise ToolError("NO", "No.", "ask_user")
    if how == "defer":
        for row in range(10_000):
            ctx.progress(row + 1, 10_000)
        raise Deferred(
            job=ctx.completion_token[::-1],  # a token is masked in a job
            note=ctx.ref,
        )
    if how == "lookup":
        raise KeyError
    if how == "retry" and ctx.attempt == 1:
        raise Retry(after=0.01)
    ctx.acquire_blocking()
    return {"pid": os.getpid(), "variables": sorted(os.environ), "actor": ctx.actor.id, "key": ctx.idempotency_key}


async def echo(ctx, arguments):
    return arguments


fleet.add_tool(name="echo", description="Echo.", schema={}, handler=echo, isolation="process")


def quote(ctx, arguments):
    return f"Used {arguments['pin']}."


fleet.add_tool(name="quote", description="Quote.", schema={}, handler=quote, isolation="process", secret={"pin"})
