"""nginx, which ends TLS and sends each request to the next of some servers."""

import socket

from tests.support.servers import Server, make_certificate, program

_CONFIG = """
daemon off;
master_process off;
pid {folder}/pid;
events {{}}
http {{
    log_format replicas '$upstream_addr $uri';
    access_log {folder}/requests replicas;
    {temporary}
    upstream toolfleet {{ {servers} }}
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate {certificate};
        ssl_certificate_key {certificate};
        location / {{
            proxy_pass http://toolfleet;
            proxy_set_header Host $http_host;
        }}
    }}
}}
"""


class Nginx(Server):
    """Fill `replicas` with the servers' URLs before it starts."""

    def __init__(self):
        super().__init__()
        self.url = f"https://127.0.0.1:{self.port}"
        self.replicas = []

    def launch(self):
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        config = _CONFIG.format(
            folder=self.folder,
            port=self.port,
            certificate=make_certificate(self.folder),
            temporary=" ".join(f"{kind}_temp_path {self.folder}/{kind};" for kind in kinds),
            servers=" ".join(f"server {url.removeprefix('http://')};" for url in self.replicas),
        )
        (self.folder / "nginx.conf").write_text(config)
        return self.spawn(
            program("nginx", "nginx-light", "/usr/sbin"), "-e", "stderr", "-c", self.folder / "nginx.conf"
        )

    def ping(self):
        socket.create_connection(("127.0.0.1", self.port)).close()

    def replicas_of(self, path):
        """Which replica answered each request for a path."""
        lines = (line.split() for line in (self.folder / "requests").read_text().splitlines())
        return [replica for replica, asked in lines if asked == path]
