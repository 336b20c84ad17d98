"""What an Upstream is made from."""

from collections.abc import Callable
from functools import partial
from weakref import WeakValueDictionary

from msgspec import Raw, Struct
from msgspec.structs import replace

from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.in_flight import BytesInFlight
from gateway.base.redaction import Redactor
from gateway.base.sealing import Fingerprints
from gateway.cluster.relay import Relay
from gateway.outbound.proxies import Proxies
from gateway.protocol.call import Traced
from gateway.settings.upstream import UpstreamSettings
from gateway.store.contract import Store
from gateway.upstream.adapters.context import WhenFull
from gateway.upstream.auth.accounts import Account, OpenAccounts
from gateway.upstream.auth.configured import ConfiguredCredentials
from gateway.upstream.auth.identity import IdentitySigner
from gateway.upstream.lists.listing import Listing, ListKind
from gateway.upstream.lists.naming import exposed_name
from gateway.upstream.lists.pinning import Pins
from gateway.upstream.lists.served import ServedDefinitions
from gateway.upstream.lists.unconnected import unconnected_lists
from gateway.upstream.lists.views import Cached
from gateway.upstream.network import own_proxies
from gateway.upstream.notifier import Notice
from gateway.upstream.sessions.pool import SessionPool
from gateway.upstream.transports.dialer import Dialer


class UpstreamContext(Struct, frozen=True):
    """What all upstreams have in common."""

    gateway_info: Raw
    max_tool_name: int
    response_bytes: int
    in_flight: BytesInFlight
    list_ttl: float
    session_timeout: float
    announce: Callable[[Notice], None]
    signer: IdentitySigner
    open_accounts: OpenAccounts
    connect_link: Callable[[str], str]  # by the upstream's name
    pins: Pins
    proxies: Proxies
    redactor: Redactor
    fingerprints: Fingerprints
    on_tools_fetched: Callable[[], None]  # when they differ from those that it had
    on_full: Callable[[str, WhenFull], None]  # with the upstream's name
    store: Store
    relay: Relay
    clock: Clock
    traced: Traced


class UpstreamParts(Struct, frozen=True):
    """Of one configured upstream. Its accounts have their own credentials, and share its limits."""

    credentials: ConfiguredCredentials
    dialer: Dialer
    background: Background
    rename: Callable[[str], str]
    definitions: ServedDefinitions
    unconnected: dict[ListKind, Cached]
    pools: set[SessionPool]
    listings: WeakValueDictionary[bytes, Listing]  # by a digest of their content

    @classmethod
    def of(cls, name: str, settings: UpstreamSettings, shared: UpstreamContext) -> "UpstreamParts":
        proxies, background = own_proxies(settings) or shared.proxies, Background()
        credentials = ConfiguredCredentials(name, settings, proxies, shared.signer, shared.clock, background)
        dialer = Dialer(
            name, settings, proxies, shared.response_bytes, shared.in_flight, credentials, background
        )
        rename = partial(exposed_name, settings.prefix_for(name), limit=shared.max_tool_name)
        unconnected = unconnected_lists(name, rename) if settings.connect else {}
        definitions = ServedDefinitions(name, settings, rename, shared.pins)
        return cls(
            credentials, dialer, background, rename, definitions, unconnected, set(), WeakValueDictionary()
        )

    def for_account(self, account: Account) -> "UpstreamParts":
        credentials, background = self.credentials.with_account(account), Background()
        dialer = self.dialer.with_credentials(credentials, background)
        return replace(self, credentials=credentials, dialer=dialer, background=background)
