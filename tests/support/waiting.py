import asyncio
import inspect

PATIENCE = 20


async def eventually(check):
    """The first truthy value of `check`, which may be async. For effects that have no event to await."""
    async with asyncio.timeout(PATIENCE):
        while True:
            value = check()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.01)
