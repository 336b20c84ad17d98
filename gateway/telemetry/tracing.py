"""OpenTelemetry spans under its conventions for MCP, from the `otel` extra."""

import asyncio

from msgspec.structs import replace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from gateway import __version__
from gateway.base.redaction import Redactor
from gateway.protocol.call import OUTCOME_KEY, Call, P, Result, Traceable
from gateway.protocol.errors import Refusal, RpcError
from gateway.protocol.fields import fields_of, opened, read, without

EXPORT_SECONDS = 3
MAX_NAME = 128
_CARRIED = ("traceparent", "tracestate")
_NAMED = {"tools/call": "gen_ai.tool.name", "prompts/get": "gen_ai.prompt.name"}
_W3C = TraceContextTextMapPropagator()


class Tracing:
    """Arguments, results and session ids are never put on a span."""

    def __init__(self, service: str, redactor: Redactor) -> None:
        own = Resource.create({"service.name": service, "service.version": __version__})
        resource = own.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(timeout=EXPORT_SECONDS)))
        self._tracer = self._provider.get_tracer("gateway", __version__)
        self._redactor = redactor

    async def close(self) -> None:
        await asyncio.to_thread(self._provider.shutdown)

    def around(self, handler: Traceable[P], upstream: str | None = None) -> Traceable[P]:
        """A server span for a client's request, or a client span for one to `upstream`."""

        async def traced(call: Call, /, *more: P.args, **named: P.kwargs) -> Result:
            carried = {key: text for key in _CARRIED if (text := read(call.meta.get(key), str))}
            name, attributes = self._describe(call, upstream)
            with self._tracer.start_as_current_span(
                name,
                None if upstream else _W3C.extract(carried),
                SpanKind.CLIENT if upstream else SpanKind.SERVER,
                attributes,
                record_exception=False,  # its text may be an upstream's
                set_status_on_exception=False,
            ) as span:
                _W3C.inject(onward := dict[str, str]())
                meta = without(call.meta, *_CARRIED) | fields_of(**onward) if onward else call.meta
                try:
                    result = await handler(replace(call, meta=meta), *more, **named)
                except BaseException as error:
                    _fail(span, error)
                    raise
                if read(result.fields.get("isError"), bool):
                    refused = opened(opened(result.fields.get("_meta")).get(OUTCOME_KEY)).get("code")
                    _mark(span, (read(refused, str) or "tool_error")[:MAX_NAME])
                return result

        return traced

    def _describe(self, call: Call, upstream: str | None) -> tuple[str, dict[str, str]]:
        name = self._redactor.text(call.method, MAX_NAME)
        attributes = {"mcp.method.name": name}
        if upstream:
            attributes["mcp_gateway.upstream"] = upstream
        else:
            attributes |= {
                "mcp.protocol.version": call.caller.version,
                "enduser.id": call.caller.principal.id,
            }
        if call.method == "tools/call":
            attributes["gen_ai.operation.name"] = "execute_tool"
        if call.method in _NAMED and (target := read(call.params.get("name"), str)):
            attributes[_NAMED[call.method]] = target = self._redactor.text(target, MAX_NAME)
            name += f" {target}"
        elif uri := read(call.params.get("uri"), str):
            attributes["mcp.resource.uri"] = self._redactor.text(uri)
        return name, attributes


def _fail(span: Span, error: BaseException) -> None:
    if isinstance(error, RpcError):
        span.set_attribute("rpc.response.status_code", str(error.code))
    _mark(span, str(error.code) if isinstance(error, RpcError | Refusal) else type(error).__name__)


def _mark(span: Span, error_type: str) -> None:
    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR)
