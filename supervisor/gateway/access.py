"""Who may come in: the tokens, the origins, and the secret of each stream."""

import hmac
from collections.abc import Mapping

import attrs

from supervisor.gateway.exchange import Exchange
from supervisor.service.callers import KEY_PREFIX, Caller, hash_of

# A secret opens the one stream that the route names, whoever owns it.
HOLDER_OF_SECRET = Caller("", is_admin=True)

_DIGEST_DIGITS = 32


@attrs.frozen(kw_only=True)
class Access:
    """`callers` are known by the hash of their token, so a look-up's time gives none away.

    `marks` has a word for each key, by its owner. A key that is removed and added gets another.
    """

    callers: Mapping[str, Caller] = attrs.field(factory=dict, repr=False)
    marks: Mapping[str, str] = attrs.field(factory=dict)
    origins: frozenset[str] = frozenset()

    def identify(self, exchange: Exchange) -> Caller | None:
        scheme, _, token = exchange.headers.get("authorization", "").partition(" ")
        # Anthropic's clients can send both, one of them with a placeholder.
        for given in (token * (scheme.lower() == "bearer"), exchange.headers.get("x-api-key", "")):
            if (given := given.strip()) and (caller := self.callers.get(hash_of(given))):
                return caller
        return None

    def cors_headers(self, exchange: Exchange) -> dict[str, str]:
        """Nothing, unless the request comes from a listed origin."""
        if (origin := exchange.headers.get("origin", "")) not in self.origins:
            return {}
        headers = {"access-control-allow-origin": origin, "vary": "origin"}
        if exchange.method != "OPTIONS":
            return headers | {"access-control-expose-headers": "*"}
        return headers | {
            "access-control-allow-methods": "GET, POST, DELETE",
            # The wildcard does not cover `authorization`.
            "access-control-allow-headers": "authorization, *",
            "access-control-max-age": "600",
        }


@attrs.define
class StreamSecrets:
    """Derived from a stream's id, so that none has to be stored.

    The key is not the token: whoever has a URL could then guess at the token offline. A secret
    ends in the mark of the key that was given it, and goes with that key.
    """

    key: bytes = attrs.field(repr=False)

    def of(self, id: str, owner: str, access: Access) -> str:
        return self._sign(id, access.marks.get(owner, "-") if owner.startswith(KEY_PREFIX) else "")

    def opens(self, id: str, secret: str, access: Access) -> bool:
        mark = secret[_DIGEST_DIGITS:]
        is_ours = hmac.compare_digest(secret.encode(), self._sign(id, mark).encode())
        return is_ours and (not mark or mark in access.marks.values())

    def _sign(self, id: str, mark: str) -> str:
        key = hmac.digest(self.key, f"mark {mark}".encode(), "sha256") if mark else self.key
        return hmac.digest(key, id.encode(), "sha256").hex()[:_DIGEST_DIGITS] + mark
