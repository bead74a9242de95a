"""What a family's file provides."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from woodstar.runtime.models.config import Config
from woodstar.runtime.models.decoder import Decoder
from woodstar.runtime.models.tensor_index import Names
from woodstar.runtime.models.weights import Weights


@dataclass(frozen=True)
class Family:
    name: str
    build: Callable[[Config, Weights], Decoder]
    names: Names
    gguf_keys: Mapping[str, str]  # config.json's key to GGUF's, beyond those that all share
    defaults: Mapping[str, object] = field(default_factory=dict)  # where config.json has no key
    json_keys: Mapping[str, str] = field(default_factory=dict)  # a shared key to this family's own
    activation: str = "silu"  # the one `hidden_act` that it computes
    section: str = ""  # where a multimodal config.json keeps the language model's settings
    ignored: tuple[str, ...] = ()  # how the names of tensors that are never used begin
    # Corrects a GGUF's settings, given its tensors' names, where published files misstate them.
    repair: Callable[[Config, Collection[str]], Mapping[str, object]] = lambda config, names: {}
