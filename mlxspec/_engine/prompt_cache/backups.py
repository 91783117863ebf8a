"""Telling backup programs to leave a folder out."""

import plistlib
import subprocess
import sys
from pathlib import Path

# The Cache Directory Tagging Specification fixes the name and the first line. Borg, restic and tar can look for it.
TAG = "CACHEDIR.TAG"
TAG_TEXT = "Signature: 8a477f597d28d172789f06886806bc55\n# mlxspec keeps cached prompts here.\n"
# `tmutil addexclusion` sets this attribute, but can take many seconds to do so.
TIME_MACHINE_ATTRIBUTE = "com.apple.metadata:com_apple_backup_excludeItem"
TIME_MACHINE_VALUE = plistlib.dumps("com.apple.backupd", fmt=plistlib.FMT_BINARY)


def exclude(folder: Path) -> None:
    """Nothing of the user's may be in the folder."""
    tag = folder / TAG
    if tag.exists():
        return
    if sys.platform == "darwin":
        command = ["/usr/bin/xattr", "-wx", TIME_MACHINE_ATTRIBUTE, TIME_MACHINE_VALUE.hex(), str(folder.absolute())]
        subprocess.run(command, capture_output=True, check=False)  # Some file systems have no attributes.
    tag.touch(mode=0o600)
    tag.write_text(TAG_TEXT, encoding="ascii")
