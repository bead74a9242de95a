"""Engram: a memory of hashed n-grams, which is added to the streams before a layer's attention."""

from array import array
from collections.abc import Sequence
from functools import partial
from itertools import count, islice
from math import isqrt

import numpy as np

from woodstar.runtime.backends.base import Norm
from woodstar.runtime.models.config import Config
from woodstar.runtime.models.layers.base import Mixer
from woodstar.runtime.models.layers.hyper import Connection, HyperAttention
from woodstar.runtime.models.layers.recall import Recall
from woodstar.runtime.models.ngrams import HASHING, Hashing, NGrams, NGramTable, gguf_table
from woodstar.runtime.models.step import Tile
from woodstar.runtime.models.weights import Weights
from woodstar.runtime.text.folding import BYTES_A_TOKEN, folded_ids
from woodstar.traces.errors import WoodstarError

GGUF_KEYS = {
    "engram_head_dim": "embedding_length_per_layer_input",
    "engram_layer_ids": "ple.layers",
    "engram_max_ngram_size": "ple.ngram_size",
    "engram_n_heads": "ple.heads_per_ngram",
    "engram_pad_token_id": "engram.pad_token_id",
    "engram_token_map": "engram.token_map",
}
_SEED_A_LAYER = 10007
_MOST_HEADS = 1024  # of all layers, since each needs a search for a prime


def hash_settings(config: Config) -> dict[str, Sequence[int]]:
    """Under GGUF's keys, and for its one table in which the layers' rows follow each other."""
    layers = config.layer_numbers("engram_layer_ids")
    length = config.count("engram_max_ngram_size", least=2)
    heads = len(layers) * (length - 1) * config.count("engram_n_heads")
    if heads > _MOST_HEADS:
        raise config.refuse("engram_n_heads", f"few enough to make at most {_MOST_HEADS} in all")
    if config.gguf:
        return dict(
            zip(HASHING, Hashing.from_gguf(config, len(layers) * length, heads), strict=True)
        )
    # The multipliers are odd, and so small that a product with an id fits in 63 bits.
    bound = max((2**63 - 1) // config.count("engram_compressed_vocab_size") // 2, 1)
    draws = [np.random.default_rng(_SEED_A_LAYER * n).integers(bound, size=length) for n in layers]
    primes = filter(_is_prime, count(config.count("engram_vocab_size", least=2)))
    hashing = Hashing.packed((2 * np.concatenate(draws) + 1).tolist(), list(islice(primes, heads)))
    return dict(zip(HASHING, hashing, strict=True))


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, isqrt(number) + 1))


def read_tables(config: Config, weights: Weights) -> dict[int, NGramTable]:
    """By layer. Safetensors have a tensor for each."""
    if not (layers := config.layer_numbers("engram_layer_ids")):
        return {}
    whole, width = Hashing(*hash_settings(config).values()), config.count("engram_head_dim")
    tables = {}
    for index, layer in enumerate(layers):
        own = Hashing(*(x[index * len(x) // len(layers) :][: len(x) // len(layers)] for x in whole))
        if config.gguf:
            table = gguf_table(weights, whole, width)
        else:
            table = weights.of_layer(layer).tensor("engram_embd.weight", sum(own.sizes), width)
            own = Hashing.packed(own.multipliers, own.sizes)
        tables[layer] = NGramTable(weights, [table], own)
    return tables


def read_ngrams(
    config: Config, weights: Weights, tables: Sequence[NGramTable], vocabulary: int
) -> NGrams:
    """Tokens that differ only in case, accents or spaces are hashed as one."""
    padding = config.count("engram_pad_token_id", least=0, most=vocabulary - 1)
    weights.reserve(8 * vocabulary, (64 if config.gguf else BYTES_A_TOKEN) * vocabulary)
    if config.gguf:
        key = config.prefix + GGUF_KEYS["engram_token_map"]
        given = weights.from_checkpoint(lambda checkpoint: checkpoint.gguf_array(key) or [])
    else:
        given = weights.from_checkpoint(folded_ids)
    ids = np.zeros(vocabulary, np.int64) if given is None else np.array(given)
    if ids.dtype.kind not in "iu" or len(ids) < vocabulary or ids.min() < 0:
        raise WoodstarError(f"{config.model} does not give each token an id for its n-gram tables")
    key = "engram_compressed_vocab_size"
    if given is not None and not config.gguf and ids.max() + 1 != config.count(key):
        raise config.refuse(key, f"{ids.max() + 1}, the number of distinct tokens in its tokenizer")
    respell = partial(_respell, array("q", ids.astype(np.int64).tobytes()), padding)
    return NGrams(tables, respell, skips_embedded=True)


def _respell(ids: Sequence[int], padding: int, window: list[int]) -> list[int]:
    """No n-gram reaches back past a position that has no token."""
    if -1 in window:
        window = (window[: window.index(-1)] + [padding] * len(window))[: len(window)]
    return list(map(ids.__getitem__, window))


class EngramAttention(HyperAttention):
    def __init__(
        self,
        config: Config,
        weights: Weights,
        connection: Connection,
        inner: Mixer,
        table: NGramTable,
    ) -> None:
        super().__init__(connection, inner)
        streams, hidden = connection.count, connection.hidden
        self.table, eps = table, config.number("rms_norm_eps")
        projection = weights.matrix("engram_kv", (streams + 1) * hidden, table.width)
        factors = ["gate"] if config.gguf else ["q", "k"]  # GGUF holds their product.
        found = [weights.floats(f"engram_{name}.weight", streams, hidden) for name in factors]
        query_norm = Norm(weights.array(np.prod(found, axis=0)), eps)
        key_norm = weights.unweighted_norm(streams, hidden, eps=eps)
        self.recall = Recall(weights, projection, query_norm, key_norm)
        self.tile_floats = max(self.tile_floats, (3 * streams + 1) * hidden + 3 * table.width)
        # Every table's rows are read before the first layer.
        self.kept_floats += table.row_floats * len(config.layer_numbers("engram_layer_ids"))

    def __call__(self, tile: Tile) -> None:
        streams = self.connection.split(tile.x)
        self.recall(tile.backend, self.table(tile), streams, streams)
        super().__call__(tile)
