"""API keys. Only their SHA-256 digests leave the process that read them."""

import hashlib
import hmac
import ipaddress
import os
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from localecb.errors import InputError


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback IP address or `localhost`."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _compute_digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


@dataclass(frozen=True)
class ApiKeys:
    """Digests of `LOCALECB_API_KEY` and `LOCALECB_ADMIN_KEY`, each None if it is not set."""

    ranking_digest: bytes | None = None
    admin_digest: bytes | None = None

    @classmethod
    def from_environment(cls, host: str | None) -> Self:
        """Read the keys of a service that listens on `host`, which is None on a cluster.

        Raises `InputError` if the keys are equal, or if there is no ranking key and `host` is not
        a loopback address.
        """
        ranking_key, admin_key = (
            os.environ.get(name, "").strip() for name in ("LOCALECB_API_KEY", "LOCALECB_ADMIN_KEY")
        )
        if not ranking_key and not (host and is_loopback(host)):
            message = f"listening on {host or 'a cluster'} needs a key; set LOCALECB_API_KEY"
            raise InputError(message, "host")
        if ranking_key and ranking_key == admin_key:
            raise InputError("LOCALECB_API_KEY and LOCALECB_ADMIN_KEY must differ")
        keys = ranking_key, admin_key
        return cls(*(_compute_digest(key.encode()) if key else None for key in keys))

    def get_permissions(self, authorization: bytes) -> tuple[bool, bool]:
        """Return whether the `authorization` header permits ranking, and administration."""
        if self.ranking_digest is None and self.admin_digest is None:
            return True, True
        scheme, _, key = authorization.partition(b" ")
        digest = _compute_digest(key.strip() if scheme.lower() == b"bearer" else b"")
        is_admin_key = hmac.compare_digest(digest, self.admin_digest or b"")
        is_ranking_key = hmac.compare_digest(digest, self.ranking_digest or b"")
        return is_admin_key or is_ranking_key or self.ranking_digest is None, is_admin_key
