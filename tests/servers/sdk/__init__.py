"""An upstream on the official Python SDK, which can be limited to one era.

It has what the conformance suite's scenarios ask of a server, and a few tools for our own tests.

    python -m tests.servers.sdk {modern,legacy,both} {stdio,http,sse} [PORT]
"""

import gc

gc.set_threshold(100_000)  # it starts often, and importing the SDK makes that many objects
