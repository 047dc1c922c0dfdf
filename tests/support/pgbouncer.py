"""PgBouncer in transaction mode, in front of a test's PostgreSQL."""

import shutil
import signal

import psycopg

from tests.support.servers import Server, program


class PgBouncer(Server):
    """It gives each transaction the next of its server connections, so a session's state never lasts."""

    stop_signal = signal.SIGKILL

    def __init__(self, postgresql):
        super().__init__()
        self._postgresql = postgresql

    def url(self, direct_url):
        return direct_url.replace(f":{self._postgresql.port}/", f":{self.port}/")

    def prepare(self):
        if self._postgresql.as_user:
            shutil.chown(self.folder, "nobody")
        (self.folder / "users").write_text('"postgres" ""\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self._postgresql.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\npool_mode = transaction\nserver_round_robin = 1\n"
        )

    def launch(self):
        return self.spawn(program("pgbouncer", "pgbouncer", "/usr/sbin"), "pgbouncer.ini", **self._postgresql.as_user)

    def ping(self):
        psycopg.connect(self.url(self._postgresql.url()), connect_timeout=2).close()
