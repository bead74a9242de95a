"""Small trained vocabularies, and awkward text to try them on."""

import json
from functools import cache

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support.containers import random_tensors, write_gguf, write_safetensors

FRAGMENTS = (
    *("the", "The", "THE", "quick", "camelCase", "HTTPServer", "'s", "'LL", "n't", "x", "I"),
    *(" ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", " \n", "\xa0", "\u3000"),
    *(
        "1",
        "42",
        "2027",
        "3.14159",
        "٣٤",
        "½",
        ".",
        ",",
        "...",
        "!?",
        "/",
        "://",
        "_",
        "(",
        "$",
        "+=",
    ),
    *(
        "é",
        "e\u0301",
        "Ünï",
        "привет",
        "Мир",
        "λόγος",
        "ქართ",
        "北京",
        "中",
        "\uff0c",
        "。",
        "ひら",
        "カナ",
    ),
    *("한국어", "नमस्ते", "ไทย", "مرحبا", "🦙", "👩\u200d🔬", "€", "“", "\U0001d400"),
)


def texts(count, seed=0, length=24, fragments=FRAGMENTS):
    rng = np.random.default_rng(seed)
    picks = (rng.integers(len(fragments), size=rng.integers(length)) for _ in range(count))
    return ["".join(fragments[index] for index in pick) for pick in picks]


@cache
def _trained(size, split):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts(3000, seed=1, length=8), trainer)
    return tokenizer.to_str()


def trained(size=700, *, split=True):
    """Without `split`, merges cross every word boundary, so that any change of a cut shows."""
    return Tokenizer.from_str(_trained(size, split))


def write_tokenizer(folder, tokenizer, config=None, **settings):
    write_safetensors(folder, random_tensors(1), config=config)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_vocabulary(path, tokenizer, pre, metadata=(), other=()):
    """A GGUF with no tensors. Added tokens are typed as llama.cpp's converter types them."""
    added = tokenizer.get_added_tokens_decoder()
    ids = range(tokenizer.get_vocab_size())
    values = {
        "model": "gpt2",
        "pre": pre,
        "tokens": [tokenizer.id_to_token(id) for id in ids],
        "token_type": [(3 if added[id].special else 4) if id in added else 1 for id in ids],
        "merges": [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]],
        **dict(metadata),
    }
    keys = {
        f"tokenizer.ggml.{key}": value for key, value in values.items() if value not in ("", [])
    }
    return write_gguf(path, {}, {**keys, **dict(other)})[0]
