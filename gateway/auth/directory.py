"""All that is stored about principals and their credentials. It needs nothing but the store."""

from gateway.audit.log import AuditLog
from gateway.auth.changes import CredentialChanges
from gateway.auth.confirmations import Confirmations
from gateway.auth.disabling import Disabling
from gateway.auth.identities import Identities
from gateway.auth.keys import Keys
from gateway.auth.oauth_server.grants import Grants
from gateway.auth.oauth_server.holders import GrantPrincipals
from gateway.auth.people import People
from gateway.auth.personal_agents import PersonalAgents
from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.store.contract import Store


class Directory:
    def __init__(self, audit: AuditLog, store: Store, clock: Clock, background: Background) -> None:
        self.changes = changes = CredentialChanges(store, clock)
        self.identities = Identities(store)
        self.agents = PersonalAgents(self.identities)
        self.keys = Keys(self.identities, changes, audit, store, clock, background)
        self.grants = Grants(changes, audit, store, clock)
        self.confirmations = Confirmations(self.identities, changes, audit, store, clock)
        self.disabling = Disabling(changes.signal, audit, store, clock)
        self.people = People(self.keys, self.confirmations, self.disabling, changes.signal, clock)
        self.holders = GrantPrincipals(self.people, self.disabling)

    async def poll(self) -> None:
        """Learn what other processes have changed, with two reads however much is stored."""
        await self.disabling.poll()
        await self.changes.poll()

    async def restore(self) -> None:
        """After the store has lost writes, take away again what those took away."""
        await self.disabling.restore()
        await self.keys.restore_ends()
        await self.grants.restore_ends()
