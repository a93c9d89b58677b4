"""Who is behind a token."""

import functools
import hashlib
import pwd

import msgspec

KEY_PREFIX = "key:"


class Caller(msgspec.Struct, frozen=True):
    owner: str
    is_admin: bool = False

    @property
    def viewer(self) -> str | None:
        """Whose streams it sees, as the service takes that: None for everybody's."""
        return None if self.is_admin else self.owner


def owner_of(key_name: str) -> str:
    return KEY_PREFIX + key_name


def hash_of(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


@functools.cache
def named_owner(uid: int) -> str:
    """For a cluster, as one user's number differs between machines."""
    try:
        return f"user:{pwd.getpwuid(uid).pw_name}"
    except KeyError:
        return f"uid:{uid}"
