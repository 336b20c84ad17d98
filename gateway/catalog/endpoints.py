"""The endpoints under /mcp: one for each upstream, and one for each toolset."""

from collections.abc import Iterator, Mapping, Sequence
from glob import escape

from gateway.base.globs import matcher
from gateway.policy.globs import may_reach, takes_all
from gateway.protocol.endpoint import Endpoint, Toolset
from gateway.settings.model import Settings
from gateway.settings.tools import ToolsetSettings
from gateway.settings.upstream import UpstreamSettings
from gateway.upstream.lists.naming import SEPARATOR


class Endpoints:
    def __init__(self, settings: Settings, builtin_groups: Sequence[str]) -> None:
        """A built-in tool's group is its name up to the `__`."""
        self._builtin_groups = builtin_groups
        self._ever: dict[str, Endpoint] = {}
        self.use(settings)

    def use(self, settings: Settings) -> None:
        wanted = {
            name: Endpoint(name, (name,), prefixed=False, builtins=False) for name in settings.upstreams
        }
        wanted |= {
            name: self._of_toolset(name, each, settings.upstreams) for name, each in settings.toolsets.items()
        }
        for name, endpoint in self._ever.items():
            vars(endpoint).update(vars(wanted.get(name) or Endpoint(name, (), builtins=False)))
        self.by_name = {name: self._ever.setdefault(name, endpoint) for name, endpoint in wanted.items()}

    def find(self, name: str) -> Endpoint | None:
        return self.by_name.get(name)

    def _of_toolset(
        self, name: str, settings: ToolsetSettings, upstreams: Mapping[str, UpstreamSettings]
    ) -> Endpoint:
        tools, always = (
            tuple(each for glob in written for each in spellings(glob, upstreams))
            for written in (settings.tools, settings.always)
        )
        reached = [
            each
            for each in (*upstreams, *self._builtin_groups)
            if any(may_reach(glob, each) for glob in tools)
        ]
        whole = frozenset(each for each in reached for glob in tools if takes_all(glob, each))
        named = whole.union(each for each in reached for glob in tools if glob.startswith(each + SEPARATOR))
        toolset = Toolset(tools, named, whole, settings.instructions, settings.discovery == "search", always)
        return Endpoint(name, tuple(dict.fromkeys(reached)), toolset=toolset)


def spellings(glob: str, upstreams: Mapping[str, UpstreamSettings]) -> Iterator[str]:
    """It, and what it means in original names if it is written with a `prefix` or an override's `name`."""
    yield glob
    first, separator, rest = glob.partition(SEPARATOR)
    for name, upstream in upstreams.items():
        own = glob
        if separator and first == upstream.prefix and first not in upstreams:
            yield (own := name + SEPARATOR + rest)
        for original, override in upstream.tools.items():
            if override.name and matcher((own,))(name + SEPARATOR + override.name):
                yield escape(name + SEPARATOR + original)
