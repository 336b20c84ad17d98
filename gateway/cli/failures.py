"""What an operator can put right is reported in one line, without a traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from gateway.auth.identities import IdentityConflict
from gateway.base.errors import RequestError
from gateway.base.escaping import visible
from gateway.settings.document import ConfigError
from gateway.store.contract import StoreError


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        sys.exit(f"error: {error}")
    except RequestError as error:
        sys.exit(f"error: {visible(str(error))}")
    except StoreError as error:
        sys.exit(f"error: store: {error}")
    except IdentityConflict as error:
        sys.exit(f"error: auth.tokens: {error}; give that token another principal")
