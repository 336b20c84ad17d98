import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.servers.puppet import text
from tests.support.wire import ERAS

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
META = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "a=b", "baggage": "c=d"}


@pytest.fixture
async def spans(monkeypatch):
    got = []

    async def collect(request):
        for resource in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            got.extend(span for scope in resource.scope_spans for span in scope.spans)
        return web.Response()

    async with RawTestServer(collect) as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", str(collector.make_url("")))
        yield got


def attributes(span):
    return {each.key: each.value.string_value for each in span.attributes}


@pytest.mark.parametrize("era", ERAS)
async def test_a_call_continues_its_callers_trace_through_to_the_upstream(spans, serve, puppet, era):
    up = await puppet(era)
    gateway = await serve({"up": up})
    client = await gateway.connect(era)
    await client.result("tools/call", name="up__echo", arguments={"a": "private"}, _meta=META)
    up.on["tools/call"] = lambda turn: text("private", isError=True)
    await client.call("up__echo")
    await client.error("tools/call", name="unknown", _meta={"traceparent": "nonsense"})
    events = await gateway.events()
    await gateway.stop()

    outgoing, incoming, _, failed, unknown = spans
    assert [(span.name, span.kind) for span in (incoming, outgoing)] == [
        ("tools/call up__echo", incoming.SPAN_KIND_SERVER),
        ("tools/call echo", incoming.SPAN_KIND_CLIENT),
    ]
    assert (incoming.parent_span_id.hex(), outgoing.parent_span_id) == (PARENT, incoming.span_id)
    sent = up.seen("tools/call")[0].params["_meta"]
    assert sent.items() >= (META | {"traceparent": f"00-{TRACE}-{outgoing.span_id.hex()}-01"}).items()
    assert [event["trace_id"] for event in events] == [TRACE, failed.trace_id.hex(), unknown.trace_id.hex()]
    assert [attributes(span).get("error.type") for span in (incoming, failed, unknown)] == [
        None,
        "tool_error",
        "-32602",
    ]
    assert attributes(incoming)["gen_ai.tool.name"] == "up__echo" and "private" not in str(spans)


async def test_without_tracing_the_context_passes_unchanged(serve, puppet):
    gateway = await serve({"up": (up := await puppet("legacy"))})
    await gateway.wire("modern").result("tools/call", name="up__echo", _meta=META)
    assert up.seen("tools/call")[0].params["_meta"] == META
