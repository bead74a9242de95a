"""The shape of a model, as its config.json gives it, and smaller models of the same structure."""

from dataclasses import dataclass, replace
from typing import Any, Self


@dataclass(frozen=True)
class Geometry:
    config: dict[str, Any]
    format: str = "Q4_K_M"  # unless another is asked for

    @property
    def num_hidden_layers(self) -> int:
        return int(self.config["num_hidden_layers"])

    @property
    def num_experts_per_tok(self) -> int:
        return int(self.config["num_experts_per_tok"])

    @property
    def n_routed_experts(self) -> int:
        return int(self.config[self._experts_key])

    @property
    def _experts_key(self) -> str:
        keys = ("n_routed_experts", "num_experts", "num_local_experts")
        return next(key for key in keys if key in self.config)

    def changed(self, **settings: object) -> Self:
        """With those of these settings that the config has."""
        return replace(self, config={k: settings.get(k, old) for k, old in self.config.items()})

    def with_experts(self, experts: int) -> Self:
        """They may be too few to be chosen by groups."""
        return self.changed(**{self._experts_key: experts}, n_group=1, topk_group=1)

    def cut(self, layers: int) -> Self:
        """Each kind of layer keeps its share, and the last has experts and full attention."""
        setting, whole = self.config.get, self.num_hidden_layers
        ratios, linear = setting("compress_ratios", []), setting("linear_attn_config", {})
        plain = ratios[:whole].count(0)
        full = [number for number in linear.get("full_attn_layers", []) if number < layers]
        return self.changed(
            num_hidden_layers=layers,
            first_k_dense_replace=min(setting("first_k_dense_replace", 0), layers - 1),
            num_hash_layers=-(-setting("num_hash_layers", 0) * layers // whole),
            compress_ratios=ratios[plain - plain * layers // whole :][:layers],
            linear_attn_config=linear | {"full_attn_layers": [*full, layers]},
            layer_types=[*setting("layer_types", [])[: layers - 1], "full_attention"],
        )
