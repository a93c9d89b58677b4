"""Telling a key from an earlier one of the same name, across reloads and restarts."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from supervisor.locations import sync_directory
from supervisor.service.callers import hash_of

logger = logging.getLogger("supervisor.daemon")


def update_marks(directory: Path, owners: Iterable[str]) -> dict[str, str]:
    """A random word for each of `owners`, which lasts until a call leaves that owner out.

    Each is in the name of an empty file, so that a full disk cannot keep one from being removed.
    """
    stems = {hash_of(owner): owner for owner in owners}
    marks = {owner: os.urandom(8).hex() for owner in stems.values()}
    if not (stems or os.path.exists(directory)):
        return marks
    try:
        directory.mkdir(0o700, exist_ok=True)
        for file in list(directory.iterdir()):
            if owner := stems.pop(file.stem, None):
                marks[owner] = file.suffix[1:]
            else:
                file.unlink()
        for stem, owner in stems.items():
            (directory / f"{stem}.{marks[owner]}").touch(0o600)
        sync_directory(directory)
    except OSError as error:
        # Removing a key must work whatever the state of the disk.
        logger.error("cannot update %s: %s; events URLs may not last", directory, error.strerror)
    return marks
