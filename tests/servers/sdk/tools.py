"""The tools: first those that the conformance scenarios name, then our own."""

import base64
import io
import json
import os
import struct
import wave
import zlib
from collections import Counter

import anyio

from tests.servers.sdk import changes
from tests.servers.sdk.talk import ROOTS, form, sample, text

TOOLS = {}
COUNTS = Counter()
STATES = {}


def tool(*names, schema=None, **properties):
    def add(function):
        fields = {key: {"type": kind} if isinstance(kind, str) else kind for key, kind in properties.items()}
        for name in names or [function.__name__]:
            described = {"name": name, "description": name.replace("_", " ")}
            TOOLS[name] = (
                function,
                described | {"inputSchema": schema or {"type": "object", "properties": fields}},
            )
        return function

    return add


def image():
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 8, 2, 0, 0, 0))
    png = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(b"\0\xff\0\0")) + chunk(b"IEND", b"")
    return {"type": "image", "mimeType": "image/png", "data": base64.b64encode(png).decode()}


def embedded(uri):
    return {"type": "resource", "resource": {"uri": uri, "mimeType": "text/plain", "text": "Embedded words."}}


@tool("test_simple_text")
async def simple_text(talk):
    return text("Plain words.")


@tool("test_image_content")
async def image_content(talk):
    return {"content": [image()]}


@tool("test_audio_content")
async def audio_content(talk):
    sound = io.BytesIO()
    with wave.open(sound, "wb") as writer:
        writer.setparams((1, 1, 8000, 0, "NONE", ""))
        writer.writeframes(b"\x80" * 8)
    return {
        "content": [
            {"type": "audio", "mimeType": "audio/wav", "data": base64.b64encode(sound.getvalue()).decode()}
        ]
    }


@tool("test_embedded_resource")
async def embedded_resource(talk):
    return {"content": [embedded("test://embedded-resource")]}


@tool("test_multiple_content_types")
async def mixed_content(talk):
    return {"content": [*text("Three kinds:")["content"], image(), embedded("test://mixed-content-resource")]}


@tool("test_error_handling")
async def failing(talk):
    return text("This one always fails.", isError=True)


@tool("test_tool_with_logging", "test_logging_tool")
async def logging(talk):
    for step in ("started", "working", "done"):
        await talk.log("info", step)
        await anyio.sleep(0.03)
    return text("Logged.")


@tool("test_tool_with_progress")
async def progressing(talk):
    for done in (0, 50, 100):
        await talk.progress(done, 100)
        await anyio.sleep(0.03)
    return text("Finished.")


@tool("test_sampling", "test_missing_capability", "test_input_required_result_sampling", prompt="string")
async def sampling(talk, prompt="Name a city."):
    (answer,) = await talk.ask(capital_question=sample(prompt))
    return text(f"The model said: {answer['content']['text']}")


@tool("test_elicitation", message="string")
async def elicitation(talk, message):
    (answer,) = await talk.ask(account=form(message, username="string", email="string"))
    return text(json.dumps(answer))


@tool("test_elicitation_sep1034_defaults")
async def defaults(talk):
    question = form(
        "Check these.",
        name={"type": "string", "default": "John Doe"},
        age={"type": "integer", "default": 30},
        score={"type": "number", "default": 95.5},
        status={"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
        verified={"type": "boolean", "default": True},
    )
    return text(json.dumps(await talk.ask(defaults=question)))


@tool("test_elicitation_sep1330_enums")
async def enums(talk):
    options = [f"option{number}" for number in (1, 2, 3)]
    titled = [{"const": f"value{number}", "title": f"Choice {number}"} for number in (1, 2, 3)]
    question = form(
        "Pick some.",
        untitledSingle={"type": "string", "enum": options},
        titledSingle={"type": "string", "oneOf": titled},
        legacyEnum={"type": "string", "enum": ["opt1", "opt2", "opt3"], "enumNames": ["One", "Two", "Three"]},
        untitledMulti={"type": "array", "items": {"type": "string", "enum": options}},
        titledMulti={"type": "array", "items": {"anyOf": titled}},
    )
    return text(json.dumps(await talk.ask(enums=question)))


@tool("test_input_required_result_elicitation", "test_streaming_elicitation", "ask_name")
async def ask_name(talk):
    (answer,) = await talk.ask(user_name=form("What is your name?", name="string"))
    return text(f"Hello, {answer['content']['name']}!" if answer["action"] == "accept" else answer["action"])


@tool("test_input_required_result_list_roots", "ask_roots")
async def ask_roots(talk):
    (answer,) = await talk.ask(client_roots=ROOTS)
    return text(" ".join(root["uri"] for root in answer["roots"]))


@tool("test_input_required_result_request_state", "test_input_required_result_tampered_state")
async def confirm(talk):
    await talk.ask(confirm=form("Go ahead?", ok="boolean"))
    return text("state-ok")


@tool("test_input_required_result_multiple_inputs", "ask_three")
async def ask_three(talk):
    name, greeting, roots = await talk.ask(
        user_name=form("What is your name?", name="string"), greeting=sample("Say hello."), client_roots=ROOTS
    )
    return text(f"{greeting['content']['text']} {name['content']['name']} {roots['roots'][0]['uri']}")


@tool("test_input_required_result_multi_round", "ask_twice")
async def ask_twice(talk):
    (first,) = await talk.ask(step1=form("What is your name?", name="string"))
    (second,) = await talk.ask(step2=form("And your color?", color="string"))
    return text(f"{first['content']['name']} likes {second['content']['color']}")


@tool("test_input_required_result_capabilities")
async def ask_what_it_can(talk):
    questions = {"elicitation": form("Name?", name="string"), "sampling": sample("Say hello.")}
    await talk.ask(**{name: question for name, question in questions.items() if name in talk.capabilities})
    return text("Asked.")


@tool("test_trigger_tool_change")
async def trigger_tool_change(talk):
    await changes.tools_changed(talk)
    return text("Announced.")


@tool("test_trigger_prompt_change")
async def trigger_prompt_change(talk):
    await changes.prompts_changed(talk)
    return text("Announced.")


@tool(
    "json_schema_2020_12_tool",
    schema={
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "$defs": {
            "address": {"$anchor": "addressDef", "type": "object", "properties": {"city": {"type": "string"}}}
        },
        "properties": {
            "address": {"$ref": "#/$defs/address"},
            "phone": {"type": "string"},
            "email": {"type": "string"},
        },
        "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
        "if": {"properties": {"contactMethod": {"const": "phone"}}, "required": ["contactMethod"]},
        "then": {"required": ["phone"]},
        "else": {"required": ["email"]},
        "additionalProperties": False,
    },
)
async def rich_schema(talk, **arguments):
    return text(json.dumps(arguments))


@tool(name="string")
async def greet(talk, name="world"):
    return text(f"Hello, {name}!")


@tool(region={"type": "string", "x-mcp-header": "Region"})
async def in_region(talk, region=None):
    return text(f"In {region}.")


@tool()
async def whoami(talk):
    return text(json.dumps({"version": talk.context.protocol_version, "pid": os.getpid()}))


@tool()
async def count(talk):
    COUNTS[session := changes.session_id(talk.context)] += 1
    return text(str(COUNTS[session]))


@tool()
async def report_then_ask(talk):
    await talk.progress(1, 2)
    return await ask_name(talk)


@tool(label="string")
async def hang(talk, label):
    STATES[label] = "running"
    try:
        await talk.progress(0, 1)
        await anyio.sleep(30)
    except anyio.get_cancelled_exc_class():
        STATES[label] = "cancelled"
        raise
    return text("Not cancelled.")


@tool(label="string")
async def state_of(talk, label):
    return text(STATES.get(label, "unknown"))


@tool(name="string")
async def add_tool(talk, name):
    tool(name)(simple_text)
    return await trigger_tool_change(talk)


@tool(uri="string")
async def touch(talk, uri):
    await changes.resource_updated(uri)
    return text("Touched.")
