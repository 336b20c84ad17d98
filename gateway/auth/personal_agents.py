"""The names of a person's own agents."""

import re

from gateway.auth.identities import Identities, agents_of
from gateway.base.errors import InvalidRequest, WrongState
from gateway.base.principal import Principal

MAX_PER_PERSON = 1000  # names, which are never forgotten
MAX_SUFFIX = 20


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

    async def of_client(self, person: Principal, name: str, origin: str) -> Principal:
        """With a number after it if the name is another's, whose held calls and trust it must not get."""
        names = [name, *(f"{name}-{number}" for number in range(2, MAX_SUFFIX + 1))]
        known = await self._identities.among([f"{person.id}/{each}" for each in names])
        taken = {each.id for each in known.values() if (each.owner, each.client) != (person.id, origin)}
        if len(taken) == len(names):
            raise WrongState("too_many_agents", f"You have had {MAX_SUFFIX} different clients of that name")
        return await self.named(person, next(each for each in names if f"{person.id}/{each}" not in taken))
