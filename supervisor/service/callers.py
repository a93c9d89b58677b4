"""Who is behind a token."""

import hashlib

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
