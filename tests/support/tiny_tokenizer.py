"""The tokenizer of the tiny checkpoints: ids 0 to 255 are bytes, then merges, then controls."""

import json

_PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_HIDDEN = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTES = [chr(byte if byte in _PRINTABLE else 256 + _HIDDEN.index(byte)) for byte in range(256)]

MERGES = [
    *(f"Ġ {letter}" for letter in "taswoibc"),
    *("h e", "i n", "e r", "o n", "r e", "a t", "e n", "o r", "e s", "i s", "a n", "l l"),
    *("Ġt he", "in g", "Ġt o", "Ġo f"),
]
BOS, EOS = "<|endoftext|>", "<|end|>"
CONTROLS = [
    *(BOS, EOS, "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"),
    *("[gMASK]", "<|observation|>"),  # llama.cpp's converter wants these of a GLM
]
TOKENS = [*_BYTES, *(merge.replace(" ", "") for merge in MERGES), *CONTROLS]
BOS_ID, EOS_ID = TOKENS.index(BOS), TOKENS.index(EOS)
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|' + message.role + '|>' + message.content + '<|end|>' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def write(folder):
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": TOKENS.index(token), "content": token, "special": True, **flags}
            for token in CONTROLS
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(TOKENS)},
            "merges": MERGES,
        },
    }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": BOS,
        "eos_token": EOS,
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
