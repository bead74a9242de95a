"""What a checkpoint's headers say about its model: enough to plan memory, and to refuse it."""

import logging

from woodstar.kv.layout import StateLayout
from woodstar.pager.dense import Ring
from woodstar.pager.rows import RowReader
from woodstar.runtime.audio.frames import AudioFormat
from woodstar.runtime.backends.base import Backend, Experts, Precision
from woodstar.runtime.checkpoint import Checkpoint
from woodstar.runtime.checkpoint.head_file import with_head_file
from woodstar.runtime.models.compiled import TAPES_LAYER_BYTES
from woodstar.runtime.models.config import Config
from woodstar.runtime.models.decoder import Decoder
from woodstar.runtime.models.families import from_gguf, from_json
from woodstar.runtime.models.family import Family
from woodstar.runtime.models.heads import HEADS, Head
from woodstar.runtime.models.journal import MOST_ROWS, journal_bytes
from woodstar.runtime.models.loader import Loader
from woodstar.runtime.models.model import Model, state_layout
from woodstar.runtime.models.scaled import check_quantisation, join_scales
from woodstar.runtime.models.weights import Weights
from woodstar.traces.collector import collector_paused
from woodstar.traces.errors import WoodstarError
from woodstar.traces.progress import Progress

log = logging.getLogger("woodstar")


class Architecture:
    @collector_paused()
    def __init__(
        self, checkpoint: Checkpoint, family: Family, config: Config, *, head: bool = False
    ) -> None:
        self._checkpoint, self._family, self._config = checkpoint, family, config
        self.has_head = head
        check_quantisation(config)
        config.require({"hidden_act": family.activation, **family.fixed})
        if config.layers > len(checkpoint.tensors):
            raise config.refuse("num_hidden_layers", "the number of layers in the weights")
        weights = self._weights = Weights(config, join_scales(checkpoint), family.names)
        self._outline, self._head = self._build(weights)
        if len((table := weights.tensor("token_embd.weight")).parts) > 1:
            raise WoodstarError(f"{config.model}: the embedding {table.name} cannot have scales")
        self._layouts: dict[Precision, StateLayout] = {
            "fast": state_layout(self._outline, self._head, "fast")
        }
        weights.refuse_unused(config.layers, family.ignored)
        tally = weights.tally

        self.family = family.name
        self.layers = config.layers
        self.hidden = config.hidden
        self.vocabulary = self._outline.vocabulary
        self.context = config.count("max_position_embeddings")
        self.top_k = max((mixture.router.top_k for mixture in self._outline.mixtures), default=0)
        self.expert_width = max((each.shape.hidden for each in self._outline.mixtures), default=0)
        self.id_routed = [mixture.layer for mixture in self._outline.mixtures if mixture.hashed]
        self.audio = self._outline.audio.format if self._outline.audio else None
        self.formats = frozenset(tally.formats)
        self.extensions = frozenset(tally.extensions)
        self.expert_extents = tally.experts
        mixtures = [*self._outline.mixtures, *(self._head.mixtures if self._head else ())]
        self.expert_formats = {each.layer: each.shape.formats for each in mixtures}
        self.dense_extents = tally.pageable  # what a layer would give up if it were paged
        untied = "output.weight" in weights
        self.output_bytes = (weights.tensor("output.weight") if untied else table).size
        self.tables = tally.tables
        # The most that weights other than routed experts take, while loading or afterwards.
        self.resident_bytes = tally.kept_bytes + tally.transient_bytes

    def step_bytes(self, rows: int, wanted: int) -> int:
        """The most activation memory of a step of `rows`, with logits for `wanted` of them."""
        return self._outline.step_bytes(rows, wanted) + (
            self._head.step_bytes(rows) if self._head else 0
        )

    def audio_format(self) -> AudioFormat:
        if self.audio is None:
            raise WoodstarError(f"{self._config.model} has no audio tower, so it takes no audio")
        return self.audio

    def state_layout(self, precision: Precision) -> StateLayout:
        if precision not in self._layouts:  # a layer sizes its carried state by the precision
            weights = Weights(self._config, self._weights.tensors, self._family.names, precision)
            self._layouts[precision] = state_layout(*self._build(weights), precision)
        return self._layouts[precision]

    @property
    def compiled_bytes(self) -> int:
        """What compiled steps keep: the arena, in powers of two, the tapes and the journal."""
        layers = (each for b in self._outline.blocks for each in (b.attention, b.feed_forward))
        journal = journal_bytes([(n.carried, n.tile_floats + n.chunk_floats) for n in layers])
        tapes = (self.layers + 1 + self.has_head) * TAPES_LAYER_BYTES  # one is for the tables
        return 2 * self.step_bytes(MOST_ROWS, MOST_ROWS) + tapes + journal

    def load(
        self,
        backend: Backend,
        experts: Experts,
        progress: Progress = lambda *_: None,
        ring: Ring | None = None,
        rows: RowReader | None = None,
    ) -> Model:
        """Read the resident weights. Embedding rows and the layers in `ring` are read when used."""
        for name in sorted(self.extensions):  # before the weights, so that the budget counts them
            backend.extension(name)
        weights = Loader(self._weights, self._checkpoint, backend, ring, rows, progress)
        decoder, head = self._build(weights)
        progress("load", weights.total_bytes, weights.total_bytes)
        return Model(decoder, backend, experts, ring, head)

    def _build(self, weights: Weights) -> tuple[Decoder, Head | None]:
        config, family = self._config, self._family
        decoder = family.build(config, weights)
        return decoder, HEADS[family.name](config, weights, decoder) if self.has_head else None


def describe(checkpoint: Checkpoint) -> Architecture:
    """Check the config and every tensor's name, shape and format, without reading a weight."""
    return Architecture(checkpoint, *recognise(checkpoint))


def describe_with_head(checkpoint: Checkpoint) -> Architecture | None:
    """Likewise with its prediction head, if it or a file beside it has one that can be run."""
    family, config = recognise(checkpoint)
    if (kind := HEADS.get(family.name)) is None:
        return None

    def holds_head(source: Checkpoint) -> bool:
        return kind.found(config, Weights(config, source.tensors, family.names))

    try:
        whole = checkpoint if holds_head(checkpoint) else with_head_file(checkpoint, config.layers)
        if whole and holds_head(whole):
            return Architecture(whole, family, config, head=True)
    except WoodstarError as error:
        describe(checkpoint)  # It raises if the fault is the model's own.
        log.warning("the multi-token prediction head is not used: %s", error)
    return None


def recognise(checkpoint: Checkpoint) -> tuple[Family, Config]:
    if checkpoint.kind == "gguf":
        return from_gguf(checkpoint.name, checkpoint.config, checkpoint.tensors)
    return from_json(checkpoint.name, checkpoint.config)
