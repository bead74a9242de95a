import re
from itertools import groupby

from tests.support.vocabularies import trained, write_tokenizer
from woodstar.runtime.checkpoint import open_checkpoint
from woodstar.runtime.replies import Call, ReplyParser, Tool
from woodstar.runtime.text import ChatFormat, Tokenizer

WEATHER = Tool(
    "get_weather",
    "The weather in a city",
    {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "days": {"type": "integer", "minimum": 0, "maximum": 9},
            "unit": {"$ref": "#/$defs/unit"},
            "hourly": {"type": "boolean"},
            "near": {"type": "array", "items": {"enum": ["sea", "hill"]}, "maxItems": 2},
        },
        "required": ["city", "days"],
        "additionalProperties": False,
        "$defs": {"unit": {"type": "string", "enum": ["C", "F"]}},
    },
)
CLOCK = Tool("clock")
TOOLS = (WEATHER, CLOCK)
CALLS = [
    Call("get_weather", {"city": '42 "Köln"\n北京', "days": 3, "unit": "C", "near": ["sea"]}),
    Call("clock", {}),
]
_MARKER = re.compile(
    r"<[|\uff5c][^|\uff5c<>' ]+[|\uff5c]>|\uff5cDSML\uff5c|\[/?[A-Z_]+\]"
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value)>"
)


def parse(format, pieces, opening="free", tools=TOOLS):
    """The parts of a reply that arrives in these pieces, with neighbours of one kind joined."""
    parser = ReplyParser(format, opening, tools)
    parts = [part for piece in pieces for part in parser.push(piece)] + parser.finish()
    joined = []
    for kind, run in groupby(parts, type):
        alike = list(run)
        joined += alike if kind is Call else [kind("".join(part.text for part in alike))]
    return joined


def chat_format(folder, template, stops=("</s>",), markers=""):
    """With a control token for each marker in `template` and `markers`, as real models have."""
    reference = trained()
    reference.add_special_tokens(["<s>", *stops, *sorted(set(_MARKER.findall(template + markers)))])
    config = {"eos_token_id": [reference.token_to_id(stop) for stop in stops]}
    settings = {"chat_template": template, "bos_token": "<s>", "eos_token": stops[0]}
    checkpoint = open_checkpoint(write_tokenizer(folder, reference, config, **settings))
    return ChatFormat.load(checkpoint, Tokenizer.load(checkpoint))
