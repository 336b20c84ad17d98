"""The authorization server behind people's connections. Neither it nor its MCP server is killed."""

from tests.servers.hosted import AuthorizationServer, HostedServer


class RotatingProvider(AuthorizationServer):
    """A refresh token works until what replaced it is used, and only its latest replacement works.

    If it ended at once, a gateway that died before storing the new one would have to lose the connection.
    """

    def __init__(self, aiohttp_server, clock):
        super().__init__(aiohttp_server, clock)
        self.token_life, self._latest, self._replaces = 3, {}, {}

    def save_token(self, token, request):
        super().save_token(token, request)
        if old := request.payload.data.get("refresh_token"):
            self.note_use(old)
            self.refresh_tokens[old] = request.user
            if unused := self._latest.get(old):
                self.refresh_tokens.pop(unused["refresh_token"], None)
                self.tokens.pop(unused["access_token"], None)
            self._latest[old] = token
            self._replaces |= dict.fromkeys((token["access_token"], token["refresh_token"]), old)

    def note_use(self, token):
        self.refresh_tokens.pop(self._replaces.get(token), None)


class AccountServer(HostedServer):
    def account_of(self, request):
        self.provider.note_use(request.headers.get(self.header, "").removeprefix("Bearer "))
        self.turns.clear()
        return super().account_of(request)
