"""Qwen4's per-layer embedding: what a hashed table holds for the latest n-grams joins the streams.

A dilated convolution of what the streams took is added as well.
"""

from collections.abc import Iterable
from functools import partial

import numpy as np

from woodstar.kv.keys import MOST_EARLIER
from woodstar.runtime.backends.extensions.elementwise import Elementwise
from woodstar.runtime.backends.extensions.recurrent import MAX_TAPS
from woodstar.runtime.backends.extensions.streams import Streams
from woodstar.runtime.models.config import Config
from woodstar.runtime.models.decoder import Block
from woodstar.runtime.models.layers.convolution import ShortConvolution
from woodstar.runtime.models.layers.delta import DeltaAttention
from woodstar.runtime.models.layers.gated_streams import PIECE, StreamAttention, stream_norm
from woodstar.runtime.models.layers.recall import Recall
from woodstar.runtime.models.ngrams import HASHING, TABLE, Hashing, NGrams, NGramTable, gguf_table
from woodstar.runtime.models.step import Tile
from woodstar.runtime.models.tensor_index import Names
from woodstar.runtime.models.weights import Weights

NAMES: Names = {
    **{f"ple_{role}": f"ple.{role}_proj" for role in ("key", "value")},
    **{f"ple_{role}": f"ple.{role}" for role in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    TABLE: "ple.ple_embedding.ngram_embedding",
    "ple.layer_multipliers": "ple.ple_embedding.layer_multipliers",
    "ple.head_vocab_sizes": "ple.ple_embedding.ngram_heads_vocab_sizes",
    "ple.head_offsets": "ple.ple_embedding.ngram_heads_offsets",
}
GGUF_KEYS = {
    "eos_token_id": "ple.eos_token_id",
    "heads_per_ngram": "ple.heads_per_ngram",
    "ngram_size": "ple.ngram_size",
    "ple_conv_kernel_size": "ple.conv_kernel",
    "ple_layer_ids": "ple.layers",
}
_MOST_HEADS = 256
_ROW_WIDTH = "embedding_length_per_layer_input"
_SHARD = "ple.ple_embedding.ngram_embedding.shard_{}"


def memory_layers(config: Config) -> list[int]:
    """config.json counts them from 1, and GGUF from 0."""
    return config.layer_numbers("ple_layer_ids", 0 if config.gguf else 1)


def _ending_id(config: Config) -> int:
    """The token that no n-gram reaches back past. It also stands for what lies beyond."""
    listed = config.get("eos_token_id")
    if isinstance(listed, list) and listed and type(listed[0]) is int and 0 <= listed[0] < 2**31:
        return listed[0]
    return config.count("eos_token_id", least=0)


def _cut_at(ending: int, window: list[int]) -> list[int]:
    for back in range(1, len(window)):
        if window[back] in (ending, -1):
            return window[:back] + [ending] * (len(window) - back)
    return window


def read_ngrams(config: Config, blocks: Iterable[Block]) -> NGrams | None:
    layers = (block.attention for block in blocks)
    tables = [layer.table for layer in layers if isinstance(layer, MemoryAttention)]
    return NGrams(tables, partial(_cut_at, _ending_id(config))) if tables else None


def gguf_settings(config: Config) -> dict[str, object]:
    if not (layers := memory_layers(config)):
        return {}
    if len(layers) > 1:
        raise config.refuse("ple_layer_ids", "one layer, for GGUF to hold it")
    hashing = _stand_in(config)
    width = config.count("ple_embed_dim", config.hidden) // len(hashing.sizes)
    own = {"ple.layers": layers, "ple.eos_token_id": _ending_id(config)}
    return dict(zip(HASHING, hashing, strict=True)) | own | {_ROW_WIDTH: width}


def _stand_in(config: Config) -> Hashing:
    """Constants of the right size, for a model whose own are not read yet, or do not exist."""
    (length, heads), least = _read_heads(config), config.count("ngram_vocab_size_base")
    multipliers = [3 ** (20 + distance) for distance in range(length)]
    return Hashing.packed(multipliers, list(range(least, least + heads)))


def _read_heads(config: Config) -> tuple[int, int]:
    """The longest n-gram, and the heads of all lengths together."""
    length = config.count("ngram_size", least=2, most=MOST_EARLIER + 1)
    return length, (length - 1) * config.count("heads_per_ngram", most=_MOST_HEADS)


def _table_in_gguf(config: Config, weights: Weights) -> NGramTable:
    hashing = Hashing.from_gguf(config, *_read_heads(config))
    return NGramTable(weights, [gguf_table(weights, hashing, config.count(_ROW_WIDTH))], hashing)


def _table_in_safetensors(config: Config, weights: Weights) -> NGramTable:
    hashing = Hashing(*map(weights.constants, HASHING, _stand_in(config)))
    places: Iterable[Weights] = [weights]
    if f"{TABLE}.weight" not in weights:
        numbers = range(config.count("split_ngram_parts"))
        places = (weights.renamed({TABLE: _SHARD.format(number)}) for number in numbers)
    shards = [place.tensor(f"{TABLE}.weight") for place in places]
    return NGramTable(weights, shards, hashing)


class MemoryAttention(StreamAttention):
    """The table's contribution comes first."""

    def __init__(self, config: Config, weights: Weights, inner: DeltaAttention) -> None:
        super().__init__(config, weights, inner)
        self.table = (_table_in_gguf if config.gguf else _table_in_safetensors)(config, weights)
        width, inputs = self.gates.streams * config.hidden, self.table.width
        keys = weights.part("ple_key", width, inputs)
        projection = weights.stack(keys, weights.part("ple_value", config.hidden, inputs))
        key_norm, query_norm, self.taken_norm = (
            stream_norm(config, weights, f"ple_norm_{name}") for name in ("key", "query", "conv")
        )
        self.recall = Recall(weights, projection, query_norm, key_norm)
        self.convolution = _dilated_convolution(config, weights, width)
        self.operations: Streams = weights.extension("streams")
        self.elementwise: Elementwise = weights.extension("elementwise")

        self.carried += (self.convolution.carried,)
        self.kept_floats += self.table.row_floats * len(memory_layers(config))
        self.tile_floats = width + max(self.tile_floats, 5 * width + 2 * inputs)

    def __call__(self, tile: Tile) -> None:
        backend, found = tile.backend, self.table(tile)
        streams = tile.x.reshape(len(tile.x), self.gates.streams, self.gates.hidden)
        spread = backend.empty(*streams.shape)
        for rows in (slice(start, start + PIECE) for start in range(0, len(streams), PIECE)):
            taken = backend.zeros(*streams[rows].shape)
            self.recall(backend, found[rows], streams[rows], taken)
            self.elementwise.add(taken, streams[rows])
            self.operations.norm(taken, self.taken_norm, out=spread[rows])
        self.convolution(tile, spread.reshape(len(spread), -1))
        self.elementwise.add(spread, streams)
        super().__call__(tile)


def _dilated_convolution(config: Config, weights: Weights, width: int) -> ShortConvolution:
    """Its taps lie an n-gram's length apart, so those between are zeros."""
    dilation = config.count("ngram_size")
    taps = config.count("ple_conv_kernel_size", most=(MAX_TAPS - 1) // dilation + 1)
    stored = weights.floats("ple_conv1d.weight", width, taps)
    dilated = np.zeros((width, (taps - 1) * dilation + 1), np.float32)
    dilated[:, ::dilation] = stored
    weights.reserve(dilated.nbytes - stored.nbytes, dilated.nbytes)
    return ShortConvolution(weights, "ngram convolution", dilated, silu=True)
