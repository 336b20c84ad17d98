import jsonschema
from openapi_spec_validator import validate

from tests.support.harness import BOB
from tests.support.wire import receipt_of


async def test_the_description_is_valid_complete_and_true_to_the_answers(serve, puppet):
    rules = [{"tools": ["up__echo"], "effect": "approve", "earn_trust": {"after": 2}}]
    gateway = await serve({"up": await puppet("modern")}, rules, memory={}, approvals={"hold": "1ms"})
    await gateway.decide(receipt_of(await gateway.wire("modern", BOB).call("up__echo")))
    await gateway.wire("modern").call("memory__remember", memory="Tea.")
    await gateway.mint(principal="carol")

    document = await gateway.get("/openapi.json", None)
    validate(document)
    described = {(method.upper(), path) for path, methods in document["paths"].items() for method in methods}
    assert described == {(route.method, route.path) for route in gateway.routes}
    for path in (path for method, path in described if method == "GET"):
        status, answer = await gateway.rest("GET", path.format(id="up"))
        response = document["paths"][path]["get"]["responses"]["200" if status == 200 else "default"]
        jsonschema.validate(answer, response["content"]["application/json"]["schema"] | document)
