"""`forward_identity`: a signed statement of who is calling."""

import base64
import hashlib
import secrets

import msgspec
from cachetools import TTLCache
from cryptography.hazmat.primitives.asymmetric import ec

from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.base.sealing import derive_key
from gateway.upstream.auth.contract import Credential

IDENTITY_HEADER = "X-Gateway-Identity"
IDENTITY_SECONDS = 120
MAX_CACHED_IDENTITIES = 10_000


class IdentitySigner:
    """Its key is derived from the gateway's secret, so every replica has the same one and none is stored."""

    def __init__(self, secret: bytes, issuer: str, clock: Clock) -> None:
        self._issuer = issuer
        self._clock = clock
        # 255 bits are always below the order of P-256.
        number = (int.from_bytes(derive_key(secret, "forwarded identity")) >> 1) + 1
        self._key = ec.derive_private_key(number, ec.SECP256R1())
        point = self._key.public_key().public_numbers()
        public = {
            "crv": "P-256",
            "kty": "EC",
            "x": _text(point.x.to_bytes(32)),
            "y": _text(point.y.to_bytes(32)),
        }
        self._key_id = _text(hashlib.sha256(msgspec.json.encode(public)).digest())  # RFC 7638
        self.jwks = {"keys": [public | {"kid": self._key_id, "use": "sig", "alg": "ES256"}]}
        self._signed: TTLCache[tuple[Principal, str], dict[str, str]] = TTLCache(
            MAX_CACHED_IDENTITIES, IDENTITY_SECONDS / 2, clock.now
        )

    def headers(self, principal: Principal, audience: str) -> dict[str, str]:
        if (headers := self._signed.get((principal, audience))) is None:
            import jwt  # it takes a while to import

            now = int(self._clock.now())
            claims = {
                "iss": self._issuer,
                "aud": audience,
                "iat": now,
                "exp": now + IDENTITY_SECONDS,
                "jti": secrets.token_hex(12),
                # The gateway's own requests, such as health checks, name the gateway.
                "sub": principal.id or self._issuer,
                "kind": principal.kind if principal.id else "gateway",
                "owner": principal.owner,
                "groups": principal.groups,
                "roles": principal.roles,
            }
            token = jwt.encode(claims, self._key, "ES256", {"kid": self._key_id})
            headers = self._signed[principal, audience] = {IDENTITY_HEADER: token}
        return headers


class ForwardedIdentity:
    per_principal = True

    def __init__(self, signer: IdentitySigner, audience: str) -> None:
        self._signer = signer
        self._audience = audience

    async def get(self, principal: Principal) -> Credential:
        return Credential(self._signer.headers(principal, self._audience))

    def rejected(self, credential: Credential) -> bool:
        return False

    async def close(self) -> None:
        pass


def _text(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")
