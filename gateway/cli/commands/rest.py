"""For the commands that call one route and print its answer."""

from typing import Any

from gateway.cli.access import GatewayAccess


def print_one(
    access: GatewayAccess, as_json: bool, route: str, record_id: str | None = None, body: object = None
) -> Any:
    from gateway.cli.api_client import run
    from gateway.cli.output import print_record

    answer = run(access, lambda client: client.call(route, record_id, body))
    print_record(answer or {"removed": record_id}, as_json)
    return answer


def print_list(
    access: GatewayAccess, as_json: bool, route: str, columns: tuple[str, ...], limit: int, **query: object
) -> None:
    from gateway.cli.api_client import run
    from gateway.cli.output import print_rows

    rows = run(access, lambda client: client.first(limit, route, **query))
    print_rows(rows, columns, as_json, "There are none.")
