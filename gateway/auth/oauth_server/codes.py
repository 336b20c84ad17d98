"""What lies between a person's consent and a client's first token: authorization codes, and device codes."""

import secrets
import string

import msgspec
from msgspec import Struct

from gateway.auth.keys import digest
from gateway.base.clock import Clock
from gateway.base.errors import Busy
from gateway.base.principal import Principal
from gateway.store.contract import ABSENT, Delete, Put, Store
from gateway.store.table import Table

CODE_SECONDS = 120
DEVICE_SECONDS = 600
MAX_CODES_PER_PERSON, MAX_DEVICE_CODES = 200, 10_000


class Consent(Struct, frozen=True):
    signed_in: Principal
    generation: int  # see disabling.Status
    principal: str  # whom the client acts as
    client_id: str
    client_name: str
    redirect_uri: str | None = None
    resource: str | None = None
    origin: str | None = None  # the client's


class Code(Struct, frozen=True):
    consent: Consent
    challenge: str
    expires: float
    grant_id: str | None = None  # once it is redeemed


class DeviceCode(Struct, frozen=True):
    user_code: str
    digest: str
    expires: float
    consent: Consent | None = None
    denied: bool = False


class Codes:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._codes = Table(store, "oauth-codes", Code)
        self._devices = Table(store, "oauth-device-codes", DeviceCode)
        self._clock = clock

    async def find(self, secret: str) -> tuple[Code | None, str]:
        return await self._codes.get(digest(secret))

    async def add(self, secret: str, code: Code) -> None:
        if await self._codes.count(code.consent.signed_in.id) >= MAX_CODES_PER_PERSON:
            raise Busy(
                "temporarily_unavailable", "You have let in too many clients just now. Try again shortly"
            )
        await self._store.commit([self.put(secret, code, ABSENT)])

    def put(self, secret: str, code: Code, version: str) -> Put:
        """It outlasts its life a little, so that a late second use is still noticed."""
        value, indexes = msgspec.json.encode(code), {code.consent.signed_in.id: ""}
        return Put(self._codes.name, digest(secret), value, version, code.expires + CODE_SECONDS, indexes)

    async def add_device(self, user_code: str) -> str:
        """Returns the device code, which starts with the user code so that one record serves both."""
        if await self._devices.count("all") >= MAX_DEVICE_CODES:
            raise Busy("temporarily_unavailable", "Too many sign-ins are under way. Try again shortly")
        secret = f"{user_code}.{secrets.token_urlsafe(32)}"
        device = DeviceCode(user_code, digest(secret), self._clock.now() + DEVICE_SECONDS)
        await self.save_device(device, ABSENT)
        return secret

    async def find_device(self, secret: str) -> tuple[DeviceCode | None, str]:
        device, version = await self.find_typed(secret.partition(".")[0])
        return (device, version) if device and device.digest == digest(secret) else (None, ABSENT)

    async def find_typed(self, user_code: str) -> tuple[DeviceCode | None, str]:
        return await self._devices.get(_letters_of(user_code))

    async def save_device(self, device: DeviceCode, version: str) -> None:
        """It outlasts its life a little, so that the client learns why it failed."""
        value, expires = msgspec.json.encode(device), device.expires + CODE_SECONDS
        put = Put(self._devices.name, _letters_of(device.user_code), value, version, expires, {"all": ""})
        await self._store.commit([put])

    def device_removal(self, device: DeviceCode, version: str) -> Delete:
        return Delete(self._devices.name, _letters_of(device.user_code), version)


def _letters_of(user_code: str) -> str:
    return "".join(letter for letter in user_code[:40].upper() if letter in string.ascii_uppercase)
