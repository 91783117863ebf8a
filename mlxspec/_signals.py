"""The signals that ask a command to end cleanly."""

import signal


def ending_signals() -> list[signal.Signals]:
    """That of a closed terminal is among them, except under `nohup`."""
    return [signal.SIGTERM] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGTERM, signal.SIGHUP]
