"""What a family asks of a checkpoint, learnt by building it with no backend and taking notes.

A family asks for tensors by their names in GGUF and for settings with their types and defaults.
So its notes are the mapping of a conversion, and no table of names is kept here.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from woodstar.pager.tensors import Tensor
from woodstar.runtime.backends import FORMATS
from woodstar.runtime.checkpoint import Checkpoint
from woodstar.runtime.models.architecture import Architecture, recognise
from woodstar.runtime.models.config import Config
from woodstar.runtime.models.family import Family
from woodstar.runtime.models.scaled import join_scales
from woodstar.runtime.models.weights import Weights

T = TypeVar("T")


@dataclass(frozen=True)
class Survey:
    family: Family
    config: Config
    settings: dict[str, Any]  # as they were read, by their keys in config.json: `section.key`
    tensors: dict[str, list[Tensor]]  # by GGUF's names: one tensor, or one for each expert


def survey(checkpoint: Checkpoint) -> Survey:
    """Refuses whatever the engine would, such as a tensor that the family has no place for."""
    family, config = recognise(checkpoint)
    architecture = Architecture(checkpoint, family, config)
    noted = _NotedConfig(config.model, config.values, config.gguf, config.aliases)
    noted.notes["max_position_embeddings"] = architecture.context
    weights = _NotedWeights(config, join_scales(checkpoint), family.names)
    family.build(noted, weights)
    return Survey(family, config, noted.notes, weights.notes)


@dataclass(frozen=True)
class _NotedConfig(Config):
    notes: dict[str, Any] = field(default_factory=dict)

    def _note(self, key: str, value: T) -> T:
        self.notes[self.prefix + key] = value
        return value

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        return self._note(key, super().count(key, default, least=least))

    def number(self, key: str, default: float | None = None, *, above: float = 0) -> float:
        return self._note(key, super().number(key, default, above=above))

    def choice(self, key: str, allowed: Sequence[T]) -> T:
        chosen = super().choice(key, allowed)
        return self._note(key, chosen) if len(allowed) > 1 else chosen

    def per_layer(self, key: str, allowed: Collection[T]) -> list[T]:
        return self._note(key, super().per_layer(key, allowed))


class _NotedWeights(Weights):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.notes: dict[str, list[Tensor]] = {}

    def _note(self, role: str, tensors: list[Tensor]) -> None:
        self.notes[role if self.layer < 0 else f"blk.{self.layer}.{role}"] = tensors

    def tensor(self, role: str, *shape: int, formats: Collection[str] = FORMATS) -> Tensor:
        tensor = super().tensor(role, *shape, formats=formats)
        if "_exps." not in role:  # fused experts are noted once they are cut apart
            self._note(role, [tensor])
        return tensor

    def routed(self, count: int, hidden: int, inner: int) -> list[list[Tensor]]:
        columns = super().routed(count, hidden, inner)
        for role, column in zip(("gate", "up", "down"), columns, strict=True):
            self._note(f"ffn_{role}_exps.weight", column)
        return columns
