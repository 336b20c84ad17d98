"""The resources and prompts."""

import json
import re

from mcp.shared.exceptions import MCPError

from tests.servers.sdk.talk import form
from tests.servers.sdk.tools import embedded, image

TEMPLATE = "test://template/{id}/data"
RESOURCES = {
    "test://static-text": {"mimeType": "text/plain", "text": "Static words."},
    "test://static-binary": {"mimeType": "image/png", "blob": image()["data"]},
    "test://watched-resource": {"mimeType": "text/plain", "text": "Watched words."},
}
PROMPTS = {
    "test_simple_prompt": [],
    "test_prompt_with_arguments": ["arg1", "arg2"],
    "test_prompt_with_embedded_resource": ["resourceUri"],
    "test_prompt_with_image": [],
    "test_input_required_result_prompt": [],
}


async def list_resources(talk):
    return {
        "resources": [{"uri": uri, "name": uri[7:], "description": "A test resource"} for uri in RESOURCES]
    }


async def list_templates(talk):
    return {"resourceTemplates": [{"uriTemplate": TEMPLATE, "name": "data"}]}


async def read_resource(talk):
    uri = talk.params["uri"]
    if match := re.fullmatch(TEMPLATE.format(id="([^/]+)"), uri):
        return {
            "contents": [{"uri": uri, "mimeType": "application/json", "text": json.dumps({"id": match[1]})}]
        }
    if uri not in RESOURCES:
        raise MCPError(code=-32602 if talk.modern else -32002, message="No such resource", data={"uri": uri})
    return {"contents": [{"uri": uri, **RESOURCES[uri]}]}


async def list_prompts(talk):
    return {
        "prompts": [
            {
                "name": name,
                "description": "A test prompt",
                "arguments": [{"name": a, "required": True} for a in takes],
            }
            for name, takes in PROMPTS.items()
        ]
    }


async def get_prompt(talk):
    name, arguments = talk.params["name"], talk.params.get("arguments") or {}
    if name == "test_input_required_result_prompt":
        (answer,) = await talk.ask(user_context=form("In what context?", context="string"))
        arguments = answer["content"]
    blocks = [{"type": "text", "text": " ".join(["A prompt.", *map(str, arguments.values())])}]
    if name == "test_prompt_with_image":
        blocks.insert(0, image())
    if name == "test_prompt_with_embedded_resource":
        blocks.insert(0, embedded(arguments["resourceUri"]))
    return {"messages": [{"role": "user", "content": block} for block in blocks]}


async def complete(talk):
    reference = talk.params["ref"]
    return {
        "completion": {
            "values": [f"{talk.params['argument']['value']} {reference.get('name') or reference['uri']}"]
        }
    }
