"""A converted model reads and writes text as its source does, or is refused."""

import base64
import json
import shutil

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from tests.support import tiny, vocabularies
from woodstar.runtime.checkpoint import open_checkpoint
from woodstar.runtime.sampling import Sampling
from woodstar.runtime.text import Tokenizer as Ours
from woodstar.runtime.text.settings import read_templates
from woodstar.runtime.text.splits import SPLITS

BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
TEXTS = vocabularies.texts(200)


def cutting(*patterns):
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence([*cuts, BYTES])


@pytest.fixture
def source(tmp_path):
    folder = shutil.copytree(tiny.safetensors(vocab_size=800), tmp_path / "source")
    (folder / "tokenizer_config.json").write_text("{}")
    return folder


@pytest.fixture
def converted(woodstar, source, tmp_path):
    def run():
        ran = woodstar("convert", source, tmp_path / "out.gguf")
        assert ran.status == 0, ran.err
        return open_checkpoint(tmp_path / "out.gguf")

    return run


def save(source, pre_tokenizer, *, whole_words=False, normalizer=None):
    tokenizer = vocabularies.trained(split=False)
    tokenizer.pre_tokenizer, tokenizer.normalizer = pre_tokenizer, normalizer
    tokenizer.model.ignore_merges = whole_words
    tokenizer.save(str(source / "tokenizer.json"))
    return tokenizer


def assert_same_ids(checkpoint, reference, texts=TEXTS):
    ours = Ours.load(checkpoint)
    for text in texts:
        assert ours.encode(text, special=True) == reference.encode(text).ids, text


@pytest.mark.parametrize("name", SPLITS)
def test_every_known_rule_is_told_from_the_others(source, converted, name):
    split = SPLITS[name]
    reference = save(source, cutting(*split.patterns), whole_words=split.whole_words)
    checkpoint = converted()
    assert SPLITS[checkpoint.config["tokenizer.ggml.pre"]].patterns == split.patterns
    assert_same_ids(checkpoint, reference)


def test_a_rule_is_known_however_it_is_spelled(source, converted):
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    assert SPLITS["qwen2"].patterns != (PRETOKENIZE_REGEX,)
    save(source, cutting(PRETOKENIZE_REGEX), normalizer=normalizers.NFC())
    assert converted().config["tokenizer.ggml.pre"] == "qwen2"


@pytest.mark.parametrize("normalizer", [None, normalizers.NFC()])
def test_decomposed_accents_keep_their_ids(source, converted, normalizer):
    reference = save(source, GPT2, normalizer=normalizer)
    assert_same_ids(converted(), reference, ["cafe\u0301 A\u030a \u1112\u1161\u11ab"])


def test_more_stop_tokens_than_gguf_has_names_for_carry_over(source, converted):
    save(source, GPT2)
    (source / "generation_config.json").write_text('{"eos_token_id": [5, 6, 7, 8, 9]}')
    assert Ours.load(converted()).stop_ids == {5, 6, 7, 8, 9}


@pytest.mark.parametrize(
    "unknown",
    [
        {"pre_tokenizer": cutting(SPLITS["qwen2"].patterns[0].replace("{1,1}", "{1,4}"))},
        {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
        {"pre_tokenizer": BYTES},
        {"pre_tokenizer": GPT2, "whole_words": True},
        {"pre_tokenizer": GPT2, "normalizer": normalizers.Lowercase()},
        {"pre_tokenizer": GPT2, "normalizer": normalizers.NFKC()},
    ],
)
def test_an_unknown_rule_is_refused_and_not_guessed(woodstar, source, tmp_path, unknown):
    save(source, **unknown)
    assert "has a pre-tokenizer that" in woodstar("convert", source, tmp_path / "out.gguf").error
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("scheme", ["first", "never"])
def test_a_sentencepiece_vocabulary_gives_the_same_ids(source, converted, scheme):
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(TEXTS, trainers.BpeTrainer(vocab_size=400, limit_alphabet=70))
    words = sorted(trained.get_vocab(), key=trained.token_to_id)
    vocab = {t: id for id, t in enumerate([*(f"<0x{byte:02X}>" for byte in range(256)), *words])}
    # As transformers restates a SentencePiece model: any two tokens that spell a third may join.
    cuts = ((word[:cut], word[cut:]) for word in words for cut in range(1, len(word)))
    merges = [pair for pair in cuts if pair[0] in vocab and pair[1] in vocab]
    reference = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    reference.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    reference.save(str(source / "tokenizer.json"))
    assert_same_ids(converted(), reference, [text.lstrip(" ") for text in TEXTS])


def test_a_tiktoken_vocabulary_gives_the_same_ids(source, converted):
    save(source, GPT2)
    spelled = Ours.load(open_checkpoint(source))
    lines = (f"{base64.b64encode(spelled.token_bytes(id)).decode()} {id}" for id in range(700))
    (source / "tiktoken.model").write_text("\n".join(lines))
    (source / "tokenizer.json").unlink()
    before, after = Ours.load(open_checkpoint(source)), Ours.load(converted())
    assert all(after.encode_prompt(text) == before.encode_prompt(text) for text in TEXTS)


def test_named_tokens_stops_templates_and_sampling_defaults_carry_over(source, converted):
    tokenizer = save(source, GPT2)
    tokenizer.add_special_tokens(["<s>", "<end>", "<turn>", "<tool>"])
    tokenizer.add_tokens(["<think>"])
    tokenizer.save(str(source / "tokenizer.json"))
    templates = [{"name": name, "template": f"{name}!"} for name in ("default", "tool_use")]
    settings = {"bos_token": "<s>", "eos_token": "<end>", "add_bos_token": True}
    (source / "tokenizer_config.json").write_text(
        json.dumps(settings | {"chat_template": templates})
    )
    generation = {"eos_token_id": [702, 701, 703], "temperature": 1, "top_k": 20, "top_p": 0.75}
    (source / "generation_config.json").write_text(json.dumps(generation))
    checkpoint = converted()
    ours = Ours.load(checkpoint)
    assert (ours.bos_id, ours.stop_ids) == (700, {701, 702, 703})
    assert ours.named_tokens == {"bos_token": "<s>", "eos_token": "<end>"}
    assert ours.encode("<think><turn>", special=True) == [704, 702]
    assert checkpoint.gguf_array("tokenizer.ggml.token_type")[703:] == [3, 4] + [5] * 95
    assert read_templates(checkpoint) == {"default": "default!", "tool_use": "tool_use!"}
    defaults = Sampling().with_defaults(checkpoint.generation)
    assert defaults == Sampling(temperature=1, top_k=20, top_p=0.75)


@pytest.mark.parametrize("text", [None, "{}", '{"model": {"type": "BPE", "vocab": {"a": 900}}}'])
def test_a_missing_or_damaged_tokenizer_is_named(woodstar, source, tmp_path, text):
    path = source / "tokenizer.json"
    path.write_text(text) if text else path.unlink()
    assert "tokenizer.json" in woodstar("convert", source, tmp_path / "out.gguf").error
