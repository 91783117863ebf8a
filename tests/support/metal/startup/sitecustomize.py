"""Python imports this as it starts, so the servers and commands that a test runs use the stand-in too."""

from support.metal import mac

mac.install()
