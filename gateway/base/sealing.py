"""Seals state that travels through a client: it cannot be read, changed, or used for anything else."""

import base64
import hmac
import secrets
from collections.abc import Sequence

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from gateway.base.clock import Clock

_NONCE_BYTES = 12


def derive_key(secret: bytes, purpose: str) -> bytes:
    return HKDF(SHA256(), 32, salt=None, info=purpose.encode()).derive(secret)


class Fingerprints:
    """To tell later whether a value is still the same. Keyed, since the value may hold a weak secret."""

    def __init__(self, secret: bytes) -> None:
        self._key = derive_key(secret, "fingerprints")

    def of(self, value: object) -> str:
        encoded = msgspec.json.encode(value, enc_hook=str, order="sorted")
        return hmac.new(self._key, encoded, "sha256").hexdigest()[:32]


class Sealer:
    def __init__(self, secret: bytes, clock: Clock) -> None:
        self._cipher = AESGCM(derive_key(secret, "handles"))
        self._clock = clock

    def seal(self, text: str, purpose: Sequence[str], life: float) -> str:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        content = msgspec.json.encode((self._clock.now() + life, text))
        sealed = self._cipher.encrypt(nonce, content, msgspec.json.encode(purpose))
        return base64.urlsafe_b64encode(nonce + sealed).decode()

    def open(self, handle: str, purpose: Sequence[str]) -> str | None:
        """None if the handle is not ours, was sealed for another purpose, or has expired."""
        try:
            data = base64.urlsafe_b64decode(handle)
            nonce, sealed = data[:_NONCE_BYTES], data[_NONCE_BYTES:]
            content = self._cipher.decrypt(nonce, sealed, msgspec.json.encode(purpose))
        except (ValueError, InvalidTag):
            return None
        expires, text = msgspec.json.decode(content, type=tuple[float, str])
        # Base64 decoding forgives stray characters; a seal does not.
        unchanged = base64.urlsafe_b64encode(data).decode() == handle
        return text if unchanged and self._clock.now() < expires else None
