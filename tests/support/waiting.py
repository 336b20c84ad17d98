import asyncio
import inspect
from functools import wraps

PATIENCE = 20
TEST_SECONDS = 120  # below the `timeout` in pyproject.toml


async def eventually(check):
    """The first truthy value of `check`, which may be async. For effects that have no event to await."""
    async with asyncio.timeout(PATIENCE):
        while True:
            value = check()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.01)


def with_deadline(test):
    @wraps(test)
    async def bounded(*arguments, **fixtures):
        async with asyncio.timeout(TEST_SECONDS):
            await test(*arguments, **fixtures)

    return bounded
