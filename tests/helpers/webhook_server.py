"""An HTTP server on loopback that records webhook requests."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WebhookServer:
    """Binds its port at once, but refuses connections until `start`.

    `respond` maps a request's JSON to a status, or to a status and a dictionary of response headers.
    `attempts` records every request, and `requests` those answered with status 200.
    """

    def __init__(self, respond=lambda body: 200):
        self.requests, self.attempts = [], []
        server = self

        class WebhookRequestHandler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                response = respond(json.loads(body))
                status, headers = response if isinstance(response, tuple) else (response, {})
                server.attempts.append((self.headers["Idempotency-Key"], body))
                if status == 200:
                    server.requests.append((self.headers, body))
                self.send_response(status)
                for name, value in {"Location": server.url, **headers}.items():
                    self.send_header(name, value)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), WebhookRequestHandler, bind_and_activate=False)
        self._server.server_bind()
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True)
        self.url = f"http://127.0.0.1:{self._server.server_port}/hook"

    def start(self):
        self._server.server_activate()
        self._thread.start()
        return self

    def close(self):
        if self._thread.is_alive():
            self._server.shutdown()
        self._server.server_close()

    def format_policy_table(self, extra_toml="", id_="ops"):
        return f'[[webhook]]\nid = "{id_}"\nurl = "{self.url}"\n{extra_toml}\n'

    def get_bodies(self):
        return [json.loads(body) for _, body in self.requests]

    def get_notifications(self):
        """Return the type and the text of each notification in the plain format."""
        return [(body["type"], body["data"]["resolution"] or body["data"]["summary"]) for body in self.get_bodies()]
