import pytest

from tests.support.webhooks import LOOPBACK, equip


@pytest.fixture
def replicas_with_webhooks(replicas, receiver):
    async def start(**webhooks):
        config = {"webhooks": LOOPBACK | webhooks, "limits": {"requests_per_second": 100_000}}
        return equip(await replicas({}, **config), receiver)

    return start
