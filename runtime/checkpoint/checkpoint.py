"""An opened checkpoint: its settings, and where each tensor lies.

Invariant: a `Checkpoint` is whole. Its shards belong together and every tensor lies inside its
file, all known from the headers before any weight is read.
"""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash
from numpy.typing import NDArray

from woodstar.pager.formats import gguf, safetensors
from woodstar.pager.formats.headers import Source
from woodstar.pager.formats.tensors import Tensor
from woodstar.runtime.checkpoint.derived import remember
from woodstar.runtime.checkpoint.files import LocalFile, read_json
from woodstar.runtime.checkpoint.hashing import SAMPLE_BYTES, FullHash, sample_stride
from woodstar.runtime.checkpoint.naming import WHOLE, weight_map
from woodstar.traces import system
from woodstar.traces.collector import collector_paused
from woodstar.traces.errors import WoodstarError

# Sampling defaults under transformers' names, with GGUF's name for each.
SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str
    kind: Literal["safetensors", "gguf"]
    config: dict[str, Any] = field(repr=False)  # config.json, or GGUF metadata less its big arrays
    tensors: Mapping[str, Tensor] = field(repr=False)
    files: tuple[Path, ...]  # the weights, in shard order
    generation: dict[str, Any]  # generation_config.json, or a GGUF's defaults under the same names
    _local: Mapping[Path, LocalFile] = field(repr=False)  # empty while the weights are on the Hub
    _header: gguf.Header | None = field(default=None, repr=False)
    # What the file system said of `files` before any of them was read.
    statuses: Mapping[Path, os.stat_result] = field(default_factory=dict, repr=False)

    @property
    def folder(self) -> Path:
        return self.files[0].parent

    @property
    def downloaded(self) -> bool:
        """False for a Hub model of which only the headers were read."""
        return bool(self._local)

    def gguf_array(self, key: str) -> list[Any] | None:
        """One metadata array of a GGUF, parsed now; None if it has no such array."""
        return self._header.array(key) if self._header else None

    def read(self, tensor: Tensor) -> NDArray[np.uint8]:
        """The stored bytes of a tensor, or of a slice of one, in a new array."""
        data = np.empty(tensor.extent.length, np.uint8)
        with self._file(tensor.extent.path).open() as file:
            system.read_into(file, data, tensor.extent.offset)
        return data

    def with_tensors(self, added: Mapping[str, Tensor], file: LocalFile) -> "Checkpoint":
        """For reading those of another file too. Hashes are asked of the original."""
        return replace(
            self, tensors={**added, **self.tensors}, _local={**self._local, file.path: file}
        )

    def check_unchanged(self) -> None:
        """Raises if a weights file was cut, rewritten, replaced or removed since it was opened."""
        for path in self.files:
            self._file(path).read(0, 0)

    def full_hash(self) -> str:
        """A hash of the config and of every weight. The first call for these files reads them."""
        self.check_unchanged()
        full = FullHash(self.tensors.values(), self.statuses)
        for _ in full.reads():
            pass
        return self._with_config(full.digest.encode())

    def sample_hash(self) -> str:
        """A hash of the config, the tensor table and samples. An edit can fall between them."""
        return self._with_config(self.sample_weights())

    def sample_weights(self) -> bytes:
        self.check_unchanged()
        return remember("samples-1", self.files, self._read_samples).files["digest"]

    def _with_config(self, weights: bytes) -> str:
        """Moving, copying or splitting the files changes neither part."""
        config = {key: value for key, value in self.config.items() if not key.startswith("split.")}
        return xxhash.xxh3_128_hexdigest(json.dumps(config, sort_keys=True).encode() + weights)

    def _read_samples(self) -> dict[str, bytes]:
        stride = sample_stride(self.tensors.values())
        digest = xxhash.xxh3_128()
        for name, tensor in sorted(self.tensors.items()):
            digest.update(repr((name, tensor.format, tensor.shape)).encode())
            start, end = tensor.extent.offset, tensor.extent.offset + tensor.extent.length
            with self._file(tensor.extent.path).open() as file:
                for offset in range(start, end, stride):
                    file.seek(offset)
                    digest.update(file.read(min(SAMPLE_BYTES, end - offset)))
        return {"digest": digest.digest()}

    def _file(self, path: Path) -> LocalFile:
        if path not in self._local:
            raise WoodstarError(f"the weights of {self.name} have not been downloaded")
        return self._local[path]


def from_disk(name: str, paths: Sequence[Path]) -> Checkpoint:
    local = {path: LocalFile(path) for path in paths}
    return from_sources(name, [file.source() for file in local.values()], local)


@collector_paused()  # It would double the time that half a million tensors take.
def from_sources(
    name: str,
    sources: Sequence[Source],
    local: Mapping[Path, LocalFile],
    each: Callable[..., Iterable[Any]] = map,
) -> Checkpoint:
    """Reads the headers, through `each`: a `map` that may run them side by side."""
    files = tuple(source.path for source in sources)
    statuses = {path: system.file_status(path) for path in local}
    if files[0].suffix == ".safetensors":
        folder = files[0].parent
        config = read_json(folder / "config.json")
        tensors = _join(each(safetensors.read_tensors, sources))
        for tensor, shard in ({} if files[0].name == WHOLE else weight_map(folder)).items():
            if tensor not in tensors or tensors[tensor].extent.path.name != shard:
                raise WoodstarError(f"{folder / shard} does not match the index: no {tensor!r}")
        generation = read_json(folder / "generation_config.json", optional=True)
        return Checkpoint(
            name, "safetensors", config, tensors, files, generation, local, None, statuses
        )

    headers: list[gguf.Header] = list(each(gguf.read_header, sources))
    _check_split(headers)
    config, tensors = headers[0].metadata, _join(header.tensors for header in headers)
    generation = {ours: config[key] for ours, key in SAMPLING_KEYS.items() if key in config}
    return Checkpoint(name, "gguf", config, tensors, files, generation, local, headers[0], statuses)


def _join(shards: Iterable[list[Tensor]]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for shard in shards:
        for tensor in shard:
            if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise WoodstarError(
                    f"{tensor.extent.path} does not match {first.extent.path.name}: "
                    f"both hold {tensor.name!r}"
                )
    return tensors


def _check_split(headers: Sequence[gguf.Header]) -> None:
    found = sum(len(header.tensors) for header in headers)
    for index, header in enumerate(headers):
        place, count = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if (place, count) != (index, len(headers)):
            claim = place + 1 if isinstance(place, int) else place
            raise header.source.fault(
                f"does not match its name: its header says shard {claim!r} of {count!r}"
            )
    for header in headers:
        if (expected := header.metadata.get("split.tensors.count", found)) != found:
            raise header.source.fault(
                f"does not match the other shards: it expects {expected!r} tensors in all, "
                f"and they hold {found}"
            )
