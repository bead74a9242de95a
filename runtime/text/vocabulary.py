"""Builds a checkpoint's tokenizer, whatever form it is published in, once for all later starts."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from woodstar.runtime.checkpoint import Checkpoint
from woodstar.runtime.checkpoint.derived import remember
from woodstar.runtime.checkpoint.files import read_json
from woodstar.runtime.text import convert
from woodstar.runtime.text.convert import Spec
from woodstar.runtime.text.shield import SHIELD, is_markup
from woodstar.traces.errors import WoodstarError


@dataclass(frozen=True, slots=True)
class Vocabulary:
    encoder: tokenizers.Tokenizer
    size: int  # one more than the highest id
    byte_level: bool  # else SentencePiece's spelling
    adds_bos: bool


def load_vocabulary(checkpoint: Checkpoint) -> Vocabulary | None:
    if (origin := _origin(checkpoint)) is None:
        return None
    settings = checkpoint.folder / "tokenizer_config.json"
    origins = [origin, *([settings] if checkpoint.kind != "gguf" and settings.exists() else [])]
    try:
        built = remember("tokenizer-0", origins, lambda: _build(checkpoint, origin))
        facts, _, spec = built.partition(b"\n")
        return Vocabulary(tokenizers.Tokenizer.from_buffer(spec), **json.loads(facts))
    except WoodstarError:
        raise
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise WoodstarError(f"{origin} holds a damaged tokenizer: {error!r}") from None


def _origin(checkpoint: Checkpoint) -> Path | None:
    if checkpoint.kind == "gguf":
        absent = checkpoint.config.get("tokenizer.ggml.model") in (None, "none", "no_vocab")
        return None if absent else checkpoint.files[0]
    paths = [checkpoint.folder / name for name in ("tokenizer.json", "tiktoken.model")]
    return next((path for path in paths if path.exists()), None)


def _build(checkpoint: Checkpoint, origin: Path) -> bytes:
    if checkpoint.kind == "gguf":
        spec = convert.from_gguf(checkpoint)
    else:
        spec = read_json(origin) if origin.suffix == ".json" else convert.from_tiktoken(origin)
        _add_declared_tokens(
            spec, read_json(origin.with_name("tokenizer_config.json"), optional=True)
        )
    _prepare(spec)
    facts = {
        "size": max(spec["model"]["vocab"].values()) + 1,
        "byte_level": '"ByteLevel"' in json.dumps([spec.get("pre_tokenizer"), spec.get("decoder")]),
        "adds_bos": spec.pop("adds_bos", False) or _starts_with_token(spec.get("post_processor")),
    }
    return f"{json.dumps(facts)}\n{json.dumps(spec)}".encode()


def _add_declared_tokens(spec: Spec, settings: dict[str, Any]) -> None:
    """Some added tokens, and all of Kimi's, are listed only in tokenizer_config.json."""
    known = {token["id"] for token in spec.setdefault("added_tokens", [])}
    spec["added_tokens"] += [
        convert.added_token(int(id), token["content"], special=token.get("special", True))
        for id, token in settings.get("added_tokens_decoder", {}).items()
        if int(id) not in known
    ]


def _prepare(spec: Spec) -> None:
    """Makes the tokenizer drop the shield, and only after it has looked for added tokens."""
    drop = {"type": "Replace", "pattern": {"String": SHIELD}, "content": ""}
    steps = [drop, *filter(None, [spec.get("normalizer")])]
    spec.update(
        normalizer={"type": "Sequence", "normalizers": steps}, truncation=None, padding=None
    )
    spec["model"]["dropout"] = None
    for token in spec["added_tokens"]:
        # Outside the vocabulary, added tokens are numbered in order whatever ids they ask for.
        spec["model"]["vocab"][token["content"]] = token["id"]
        if token["special"] or is_markup(token["content"]):
            token["normalized"] = False


def _starts_with_token(processor: Spec | None) -> bool:
    if not processor:
        return False
    if processor["type"] == "TemplateProcessing":
        return "SpecialToken" in processor["single"][0]
    return any(map(_starts_with_token, processor.get("processors", ())))
