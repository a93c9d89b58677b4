"""Who is behind a token."""

import hashlib

import attrs

KEY_PREFIX = "key:"


@attrs.frozen
class Caller:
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
