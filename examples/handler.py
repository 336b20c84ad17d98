"""A webhook handler: it checks the signature, does each piece of work once, and answers 2xx.

    WEBHOOK_SECRET=whsec_... python examples/handler.py 8080

docs/webhooks.md shows how to register it.
"""

import os
import sys

from aiohttp import web

from gateway.webhooks import InvalidDelivery, verify

SECRET = os.environ.get("WEBHOOK_SECRET") or sys.exit("Set WEBHOOK_SECRET to the handler's secret.")
# A delivery can come twice. A real handler keeps these in the same transaction as its work.
done: set[str] = set()


async def receive(request: web.Request) -> web.Response:
    try:
        envelope = verify(SECRET, request.headers, await request.read())
    except InvalidDelivery as error:
        return web.Response(status=401, text=str(error))
    if envelope.idempotency_key not in done:
        print(f"{envelope.action or envelope.type} for {envelope.principal}: {envelope.data!r}", flush=True)
        done.add(envelope.idempotency_key)
    return web.Response(text="done")


app = web.Application(client_max_size=2 << 20)
app.router.add_post("/", receive)
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8080, print=None)
