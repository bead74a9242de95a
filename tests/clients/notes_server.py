"""An MCP server on standard input and output, with one tool. Agents put it in a namespace."""

import json
import sys

TOOL = {
    "name": "find",
    "description": "Find a note by its title",
    "inputSchema": {"type": "object", "properties": {"title": {"type": "string"}}},
    "annotations": {"readOnlyHint": True},
}


def answer(method, given):
    if method == "initialize":
        return {
            "protocolVersion": given["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "notes", "version": "1"},
        }
    if method == "tools/call":
        text = f"Backwards it is {given['arguments']['title'][::-1]}."
        return {"content": [{"type": "text", "text": text}]}
    return {"tools": [TOOL]} if method == "tools/list" else {}


for request in map(json.loads, sys.stdin):
    if "id" in request:
        result = answer(request["method"], request.get("params"))
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
