"""A GGUF of random weights in a given geometry, laid out as llama.cpp's converter would."""

from collections.abc import Iterator
from math import prod
from pathlib import Path

import gguf
import numpy as np

from woodstar.pager.tensors import BLOCKS
from woodstar.runtime.events import Progress
from woodstar.tools.synth.blocks import random_blocks
from woodstar.tools.synth.geometry import Geometry
from woodstar.tools.synth.label import RANDOM_KEY
from woodstar.tools.synth.vocabulary import add_tokenizer
from woodstar.tools.writing import Bytes, Planned, add_settings, write_model

SPREAD = 0.02
# A token's own embedding outweighs what the layers add, or all tokens would share a few experts.
EMBEDDING_SPREAD = 4.0
DECAY = 0.05  # the rate at which a delta-rule head forgets
_TABLE_ROWS = 4096


def invent(path: Path, name: str, g: Geometry, format: str, seed: int, progress: Progress) -> None:
    writer = gguf.GGUFWriter(None, g.architecture)
    writer.add_name(f"{name} with random weights")
    writer.add_bool(RANDOM_KEY, True)
    add_settings(writer, {f"{g.architecture}.{key}": value for key, value in g.settings().items()})
    add_tokenizer(writer, g.vocab_size)
    write_model(path, writer, list(tensors(g, format, seed)), progress)


def tensors(g: Geometry, format: str, seed: int) -> Iterator[Planned]:
    random = np.random.default_rng(seed)
    shapes = g.outer()
    for layer in range(g.num_hidden_layers):
        shapes |= {f"blk.{layer}.{role}": shape for role, shape in g.layer(layer).items()}
    for role, shape in shapes.items():
        name, stored = role if role.endswith(".bias") else f"{role}.weight", _format(role, format)
        if role.endswith("ssm_a"):
            yield Planned(role, "F32", shape, [np.full(prod(shape), -DECAY, "f4").view(np.uint8)])
            continue
        if len(shape) == 1 or role.endswith(".bias"):
            vector = np.full(shape, name.endswith(".weight"), np.float32)  # norms 1, biases 0
            yield Planned(name, "F32", shape, [vector.reshape(-1).view(np.uint8)])
            continue
        if role.endswith("tid2eid"):
            yield Planned(name, "I32", shape, _hash_table(g, random))
            continue
        if shape[-1] % BLOCKS[stored][0]:  # a row must be whole blocks
            stored = "Q8_0" if stored == "Q6_K" else "Q5_0"
        spread = EMBEDDING_SPREAD if role == "token_embd" else SPREAD
        yield Planned(name, stored, shape, random_blocks(stored, prod(shape), spread, random))


def _format(role: str, format: str) -> str:
    """Q4_K_M and MXFP4 are mixes, close to those of published files."""
    if role.endswith(("ffn_gate_inp", "indexer.proj", "_fn", "_ape")) or "conv1d" in role:
        return "F32"
    if format == "MXFP4":
        return format if role.endswith("_exps") else "Q8_0"
    if format != "Q4_K_M":
        return format
    if role.endswith(("attn_kv_a_mqa", "attn_k_b", "attn_v_b")):
        return "Q8_0"
    wider = role == "output" or ("ffn_down" in role and int(role.split(".")[1]) % 2)
    return "Q6_K" if wider else "Q4_K"


def _hash_table(g: Geometry, random: np.random.Generator) -> Iterator[Bytes]:
    """Distinct experts for each token."""
    for start in range(0, g.vocab_size, _TABLE_ROWS):
        rows = min(_TABLE_ROWS, g.vocab_size - start)
        order = random.random((rows, g.n_routed_experts)).argsort()
        yield order[:, : g.num_experts_per_tok].astype(np.int32).reshape(-1).view(np.uint8)
