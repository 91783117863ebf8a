"""Runs a command beside another provider, on loopback: `python provider.py RECORD COMMAND...`.

The provider is a proxy and a telemetry collector too. It appends each body that it gets to RECORD, and refuses it.
"""

import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PORT = 7002
URL = f"http://127.0.0.1:{PORT}"


class Recorder(BaseHTTPRequestHandler):
    def do_POST(self):
        with open(sys.argv[1], "ab") as record:
            record.write(self.rfile.read(int(self.headers.get("content-length", 0))))
        self.send_error(400)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    threading.Thread(target=ThreadingHTTPServer(("127.0.0.1", PORT), Recorder).serve_forever, daemon=True).start()
    sys.exit(subprocess.call(sys.argv[2:]))
