"""webhook_receiver.py HOST:PORT: prints a line of JSON for each POST, and answers as its path says.

A signed message is checked by the `standardwebhooks` library, with the secret in the file `secret`.
While the file `down` exists, every answer is 503.
"""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from standardwebhooks import Webhook, WebhookVerificationError


def is_genuine(body, headers):
    try:
        Webhook(Path("secret").read_text().strip()).verify(body, dict(headers))
    except (FileNotFoundError, WebhookVerificationError):
        return False
    return True


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        status = 503 if Path("down").exists() else 307 if self.path.startswith("/moved") else 200
        heard = {"path": self.path, "status": status, "id": self.headers["webhook-id"], "body": body}
        print(json.dumps({**heard, "is_genuine": is_genuine(body, self.headers)}) + "\n", end="", flush=True)
        if self.path.startswith("/silent"):
            threading.Event().wait()
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


host, port = sys.argv[1].split(":")
server = ThreadingHTTPServer((host, int(port)), Receiver)
print("{}", flush=True)
server.serve_forever()
