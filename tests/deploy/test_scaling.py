import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.apps.counter import entries
from tests.support.servers import wait_until
from tests.support.turns import call, run


def test_scaling_and_replacing_workers_under_load_harms_no_call(deploy, broker_url):
    fleet = deploy("tests.apps.counter:fleet", broker_url)
    workers, client = fleet.start(1, "--concurrency=8"), fleet.client()
    names, results = map(str, itertools.count()), []
    released, finished = threading.Event(), threading.Event()

    def converse():
        while not finished.wait(0.05):
            calls = [call(tool, name=next(names)) for tool in ("write", "slotted", "write")]
            results.extend(run(client, *calls, *[call("novelty")] * released.is_set()).results)

    def carry_on():
        """Until each worker has run more calls."""
        before = len(results)
        wanted = {worker.pid for worker in workers}
        wait_until(lambda: wanted <= {result.output["pid"] for result in results[before:] if result.ok}, 60)

    def retire(count):
        leaving, workers[:] = workers[:count], workers[count:]
        for worker in leaving:
            worker.process.terminate()
        assert [worker.process.wait(60) for worker in leaving] == [0] * count
        carry_on()

    with ThreadPoolExecutor(8) as threads:
        conversations = [threads.submit(converse) for _ in range(8)]
        try:
            carry_on()
            workers += fleet.start(3, "--concurrency=8")
            carry_on()
            retire(3)
            workers += fleet.start(1, "--concurrency=8", NEW_VERSION=1)
            released.set()
            carry_on()
            wait_until(lambda: sum(result.tool == "novelty" for result in results) >= 20)
            retire(1)
        finally:
            finished.set()
    for conversation in conversations:
        conversation.result()

    assert Counter(result.status for result in results).keys() == {"succeeded"}
    entered = [entry for entry in entries(fleet.folder) if entry["tool"] != "out"]
    assert len(entered) == len(results)
    assert sorted(entry["name"] for entry in entered if entry["name"]) == sorted(map(str, range(int(next(names)))))
