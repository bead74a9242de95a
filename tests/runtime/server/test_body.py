import base64
import json
import random

import pytest

from tests.runtime.server.support import MESSAGES
from woodstar.runtime.server.body import IncomingBody


def encoded(magic, size, seed=0):
    return base64.b64encode(magic + random.Random(seed).randbytes(size)).decode()


PNG, JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff\xe0"
ESCAPES = [{}, {"/": "\\/"}, {"+": "\\u002B"}]  # as Python, PHP and .NET write JSON


@pytest.mark.parametrize("escapes", ESCAPES)
def test_only_payloads_are_shortened_however_the_body_is_cut(escapes):
    payloads = [
        {"data": encoded(PNG, 20_000)},
        {"data": encoded(JPEG, 20_000)},
        {"url": "data:image/webp;base64," + encoded(b"", 20_000)},
    ]
    others = [
        {"data": encoded(PNG, 100)},
        {"data": encoded(b"plain", 9000)},
        {"text": json.dumps(payloads[0])},
    ]
    sent = json.dumps([*payloads, *others, *payloads]).translate(str.maketrans(escapes)).encode()
    results = set()
    for seed in range(8):
        draw, body, at = random.Random(seed), IncomingBody(), 0
        while at < len(sent):
            body.add(sent[at : (at := at + draw.choice([1, 7, 500, 7000, 10**6][: 3 + seed % 3]))])
        results.add(bytes(body.kept))
    (kept,) = results
    read = json.loads(kept)
    assert read[3:6] == others and read[:3] == read[6:]
    for short, whole in zip(read, payloads, strict=False):
        ((key, text),) = short.items()
        assert whole[key].startswith(text) and len(text) < 1100


def test_screenshots_in_a_history_do_not_count_toward_the_limit(server):
    image = {"type": "image", "source": {"type": "base64", "data": encoded(PNG, 3 << 20)}}
    messages = [{"role": "user", "content": "Look"}]
    for id in "ab":
        call = {"type": "tool_use", "id": id, "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": id, "content": [image]}
        messages += [
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [result]},
        ]
    response = server.http.post(MESSAGES, json={"messages": messages, "max_tokens": 1})
    assert response.status_code == 200, response.text
