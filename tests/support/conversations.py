"""Messages and tools, as chat templates take them."""

from itertools import takewhile

from mlxspec._chat.tools import Tool

POINT = {"type": "object", "properties": {"x": {"type": "number"}, "Content-Type": {"type": "string"}}}
PARAMETERS = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "-n": {"type": "boolean"},
        "count": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "label": {"type": ["string", "null"]},
        "level": {"enum": [1, 2], "default": 1},
        "point": {"$ref": "#/$defs/point"},
        "names": {"type": "array", "items": {"type": "string"}},
    },
    "$defs": {"point": POINT},
}
TOOLS = [Tool(name, f"It is {name}-tool.", PARAMETERS) for name in ("run", "run_all", "fs.read")]
SYSTEM = {
    "role": "system",
    "content": "Follow the house rules, all of them, on every day of the week and year.",
}


def user(text):
    return {"role": "user", "content": text}


def assistant(content="", calls=(), reasoning="", step=0):
    message = {"role": "assistant", "content": content} | ({"reasoning_content": reasoning} if reasoning else {})
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    listed = [{"id": f"call_{step}_{n}", "type": "function", "function": f} for n, f in enumerate(functions)]
    return message | ({"tool_calls": listed} if listed else {})


def result(text, number=0, step=0):
    return {"role": "tool", "tool_call_id": f"call_{step}_{number}", "content": text}


def shared_length(ours, theirs):
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(ours, theirs, strict=False))))
