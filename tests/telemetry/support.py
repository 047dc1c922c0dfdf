"""The other ends of a worker's telemetry: a Sentry receiver, a Flower process and an HTTP client."""

import base64
import gzip
import json
import re
import subprocess
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client.parser import text_string_to_metric_families
from sentry_sdk.envelope import Envelope

from tests.support.processes import COMMAND, environment
from tests.support.servers import wait_until

APP = "tests.telemetry.watched:fleet"

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url, login=None, method="GET"):
    """The status and the text."""
    headers = {"Authorization": "Basic " + base64.b64encode(login.encode()).decode()} if login else {}
    request = urllib.request.Request(url, b"" if method == "POST" else None, headers, method=method)
    try:
        with _direct.open(request, timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def url_of(worker):
    return "http://127.0.0.1:" + re.search(r"are on port (\d+)", worker.output())[1]


def scrape(worker):
    """By name and then by labels, without the fleet's."""
    samples = {}
    for family in text_string_to_metric_families(fetch(url_of(worker) + "/metrics")[1]):
        for sample in family.samples:
            labels = (value for name, value in sorted(sample.labels.items()) if name != "fleet")
            samples[sample.name, *labels] = sample.value
    return samples


def sightings(secret, text):
    """Where the secret shows, as it is or within the base64 of a Kombu message, with what comes before it."""
    forms = [secret, *(base64.b64encode(b"x" * shift + secret.encode()).decode()[4:-4] for shift in range(3))]
    return [text[max(text.index(form) - 300, 0) : text.index(form) + len(form)] for form in forms if form in text]


class SentryReceiver:
    def __init__(self):
        self.bodies = bodies = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                encoding = self.headers.get("Content-Encoding")
                if encoding == "br":
                    import brotli

                    body = brotli.decompress(body)
                bodies.append(gzip.decompress(body) if encoding == "gzip" else body)
                self.send_response(200)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.dsn = f"http://key@127.0.0.1:{self._server.server_port}/1"
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def text(self):
        return b"\n".join(self.bodies).decode()

    def _items(self, kind):
        envelopes = map(Envelope.deserialize, list(self.bodies))
        return [json.loads(item.get_bytes()) for envelope in envelopes for item in envelope if item.type == kind]

    def events(self):
        return self._items("event")

    def spans(self):
        spans = [span for batch in self._items("span") for span in batch["items"]]
        return [span | {name: entry["value"] for name, entry in span["attributes"].items()} for span in spans]


class Flower:
    def __init__(self, deployment, *arguments, login=None):
        self.log, self.login = deployment.folder / "flower.log", login
        variables = deployment.variables | ({"FLOWER_BASIC_AUTH": login} if login else {})
        with open(self.log, "wb") as file:
            self.process = subprocess.Popen(
                [*COMMAND, "flower", "--port", "0", *arguments],
                env=environment(**variables),
                stdout=file,
                stderr=file,
                cwd=deployment.folder,
            )

    def __enter__(self):
        def announced():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(r"is at (\S+?)/?\n", self.log.read_text())

        try:
            self.url = wait_until(announced, 60)[1]
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        self.process.kill()
        self.process.wait()

    def get(self, path):
        status, text = fetch(self.url + path, self.login)
        assert status == 200, text.partition("<main")[2][:2000]
        return text

    def workers(self):
        return json.loads(self.get("/workers?json=1"))["data"]

    def tasks(self):
        return json.loads(self.get("/api/tasks"))
