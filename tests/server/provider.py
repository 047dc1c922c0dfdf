"""An OpenID Connect provider on loopback. It insists on PKCE, the client's secret, and codes that are used once."""

import base64
import hashlib
import json
import secrets
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

from joserfc import jwt
from joserfc.jwk import ECKey, KeySet

CLIENT = {"oidc_client_id": "console", "oidc_client_secret": "s3cret"}


class Provider(ThreadingHTTPServer):
    """Whoever opens its page is signed in with `claims`, or refused if those are None."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://localhost:{self.server_port}"
        self.claims, self.codes = None, {}
        self.change_key()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,)).start()
        return self

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()

    def change_key(self):
        self.key = self.signing_key = ECKey.generate_key("P-256", auto_kid=True)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        provider, url = self.server, urlsplit(self.path)
        if url.path == "/authorize":
            asked, code = dict(parse_qsl(url.query)), secrets.token_hex(8)
            provider.codes[code] = asked, provider.claims
            told = {"error": "access_denied"} if provider.claims is None else {"code": code}
            self._send(303, {}, Location=f"{asked['redirect_uri']}?{urlencode(told | {'state': asked['state']})}")
        elif url.path == "/keys":
            self._send(200, KeySet([provider.key]).as_dict())
        else:
            paths = {"authorization_endpoint": "/authorize", "token_endpoint": "/token", "jwks_uri": "/keys"}
            described = {"issuer": provider.url} | {name: provider.url + path for name, path in paths.items()}
            self._send(200, described | {"id_token_signing_alg_values_supported": ["ES256"]})

    def do_POST(self):
        provider, form = self.server, dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        asked, claims = provider.codes.pop(form["code"], ({}, None))
        challenge = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest()).decode()
        expected = {"code_challenge": challenge.rstrip("="), "code_challenge_method": "S256", "response_type": "code"}
        is_client = self.headers["Authorization"] == f"Basic {base64.b64encode(b'console:s3cret').decode()}"
        if not (is_client and (expected | {"redirect_uri": form["redirect_uri"]}).items() <= asked.items()):
            self._send(400, {"error": "invalid_grant"})
            return
        now, key = int(time.time()), provider.signing_key
        usual = {"iss": provider.url, "aud": asked["client_id"], "iat": now, "exp": now + 60, "nonce": asked["nonce"]}
        token = jwt.encode({"alg": "ES256", "kid": provider.key.kid}, usual | claims, key)
        self._send(200, {"access_token": "unused", "token_type": "Bearer", "id_token": token})

    def _send(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass
