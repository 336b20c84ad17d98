"""The names of a person's own agents."""

import re

from gateway.auth.identities import Identities, agents_of
from gateway.base.errors import InvalidRequest, WrongState
from gateway.base.principal import Principal

MAX_PER_PERSON = 1000  # names, which are never forgotten
MAX_SUFFIX = 9


class PersonalAgents:
    def __init__(self, identities: Identities) -> None:
        self._identities = identities

    async def named(self, person: Principal, name: str) -> Principal:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,59}", name):
            raise InvalidRequest(
                "name: use up to 60 letters, digits, dots, - and _, starting with a letter or digit"
            )
        agent = Principal(f"{person.id}/{name}", "agent", person.id, personal=True)
        if flaw := agent.flaw():
            raise InvalidRequest(f"name: together with your own id, it {flaw[1]}")
        known, _ = await self._identities.records.get(agent.id)
        if known is None and await self._identities.records.count(agents_of(person.id)) >= MAX_PER_PERSON:
            raise WrongState(
                "too_many_agents", f"You have had {MAX_PER_PERSON} agents. Use one of their names"
            )
        if known is not None and not (known.personal and known.owner == person.id):
            raise WrongState("principal_conflict", f"'{agent.id}' is taken, and is not your personal agent")
        return agent

    async def like(self, person: Principal, name: str) -> Principal:
        """For a client, which cannot be asked for another name if a service agent has that one."""
        names = [name, *(f"{name}-{number}" for number in range(2, MAX_SUFFIX + 1))]
        known = await self._identities.among([f"{person.id}/{each}" for each in names])
        taken = {each.id for each in known.values() if not (each.personal and each.owner == person.id)}
        return await self.named(person, next((n for n in names if f"{person.id}/{n}" not in taken), name))
