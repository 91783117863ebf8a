"""The server process that `mlxspec launch` starts: `python -m mlxspec._cli.launched LOG_FILE serve ...`.

Its standard input is a pipe from `launch`. The first line is the API key, in JSON, since any account can read a
command line. The next means that the agent is taking over the terminal. The end of the input means that `launch` is
gone, however it ended, and that the model's memory must be given back.
"""

import json
import logging
import os
import signal
import sys
import threading

from .._errors import log
from . import app, terminal


class Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return terminal.inert(super().format(record))


def _log_to(path: str) -> None:
    with open(path, "ab") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(Lines("%(asctime)s %(levelname)s %(message)s"))
    log.handlers = [handler]


def _follow_launch(log_file: str) -> None:
    try:
        if os.read(sys.stdin.fileno(), 64):
            _log_to(log_file)
            os.read(sys.stdin.fileno(), 64)
    finally:
        os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    sys.argv.append(f"--api-key={json.loads(sys.stdin.readline())}")
    threading.Thread(target=_follow_launch, args=[sys.argv.pop(1)], daemon=True).start()
    app.main()
