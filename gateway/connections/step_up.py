"""When a person is asked to connect again for more scopes (2026-07-28 authorization, "Step-Up")."""

from collections.abc import Sequence

from msgspec.structs import replace

from gateway.connections.account import ConnectedAccount

MAX_STEP_UPS, WINDOW_SECONDS = 3, 3600.0


def may_ask_again(account: ConnectedAccount, scopes: Sequence[str], now: float) -> bool:
    """Not if that has just been tried for these scopes, nor over and over for new ones."""
    recent = _recent(account, now)
    was_in_vain = account.is_step_up and bool(recent) and set(scopes) <= set(account.requested)
    return not was_in_vain and len(recent) < MAX_STEP_UPS


def succeeding(earlier: ConnectedAccount | None, account: ConnectedAccount, now: float) -> ConnectedAccount:
    """A new account, with its holder's step-ups so far."""
    if earlier is None:
        return account
    is_step_up = earlier.wanted is not None
    return replace(
        account, is_step_up=is_step_up, step_ups=(*_recent(earlier, now), *[now] * is_step_up)[-MAX_STEP_UPS:]
    )


def given_up(account: ConnectedAccount, now: float) -> ConnectedAccount:
    """After the provider has refused the scopes. Or every later sign-in would ask for them, and fail."""
    return replace(account, requested=(), wanted=None, step_ups=(*_recent(account, now), now)[-MAX_STEP_UPS:])


def _recent(account: ConnectedAccount, now: float) -> list[float]:
    return [time for time in account.step_ups if now - time < WINDOW_SECONDS]
