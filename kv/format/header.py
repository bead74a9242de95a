"""The 40 bytes that open every file of rows, and so the shape of its records."""

import struct
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from xxhash import xxh32_intdigest

from woodstar.kv.layout import StateLayout
from woodstar.traces.errors import WoodstarError

COLIBRI = "COLIKV1"  # a named conversation of an MLA model
NATIVE = "WOODKV1"  # a named conversation of any other model
SEGMENT = "WOODRN1"  # a part of the automatic store
HEADER_BYTES = 40
_FIELDS = struct.Struct("<8s6iii")
_LARGEST_RECORD = 64 << 20  # 25 times that of a 70B model with full float32 keys and values


class UnknownFormat(WoodstarError, ValueError):
    """The bytes are no header that this release knows."""


@dataclass(frozen=True)
class Header:
    """All of a header but its record count, which is the one part that changes."""

    magic: str
    geometry: tuple[int, int, int, int, int, int]
    value_bytes: int  # 2 or 4; 0 in COLIKV1, whose values are float32

    def __post_init__(self) -> None:
        widths = (0,) if self.magic == COLIBRI else (2, 4)
        if (
            self.magic not in (COLIBRI, NATIVE, SEGMENT)
            or self.value_bytes not in widths
            or not all(0 <= number < 1 << 31 for number in self.geometry)
            or not 0 < 4 * self.elements <= _LARGEST_RECORD
        ):
            raise UnknownFormat("its header describes no possible record")

    @classmethod
    def for_conversation(cls, layout: StateLayout) -> "Header":
        latents = [plane for plane in layout.planes if plane.kind == "latent"]
        indexes = [plane for plane in layout.planes if plane.kind == "index"]
        shapes = {(plane.kind, plane.heads, plane.width, plane.rotary) for plane in layout.planes}
        if (
            layout.carried
            or not latents
            or layout.planes != (*latents, *indexes)
            or len(shapes) != 1 + bool(indexes)
            or any(plane.heads != 1 for plane in layout.planes)
        ):
            return cls.native(layout, NATIVE)
        width, rotary = latents[0].width, latents[0].rotary
        index_width = indexes[0].width if indexes else 0
        geometry = len(latents), width - rotary, rotary, index_width, len(indexes)
        return cls(COLIBRI, (*geometry, layout.vocabulary), 0)

    @classmethod
    def native(cls, layout: StateLayout, magic: str) -> "Header":
        # Saved files hold this hash, so what goes into it can never change.
        parts = [
            *((p.layer, p.kind, p.heads, p.width, p.rotary, p.every) for p in layout.planes),
            *((part.layer, part.name, part.size) for part in layout.carried),
        ]
        shapes = xxh32_intdigest(repr(parts).encode()) >> 1
        geometry = len(layout.planes), layout.position_elements, shapes, len(layout.carried), 0
        return cls(magic, (*geometry, layout.vocabulary), np.dtype(layout.dtype).itemsize)

    @classmethod
    def parse(cls, data: bytes) -> "Header":
        name = data[:8].removesuffix(b"\0").decode("latin-1")
        if name in ("COLIKV2", "COLIKV3"):
            raise WoodstarError(f"it is {name}, a lossy form of Colibri's; only {COLIBRI} is read")
        if name not in (COLIBRI, NATIVE, SEGMENT):
            raise UnknownFormat("it is not a saved conversation, or is from a later release")
        if len(data) < HEADER_BYTES:
            raise UnknownFormat("it ends inside its header")
        numbers = _FIELDS.unpack_from(data)
        return cls(name, numbers[1:7], 0 if name == COLIBRI else numbers[8])

    @staticmethod
    def count(data: bytes) -> int:
        return max(int.from_bytes(data[32:36], "little", signed=True), 0)

    def pack(self, count: int) -> bytes:
        return _FIELDS.pack(self.magic.encode(), *self.geometry, count, self.value_bytes)

    def same_shape(self, other: "Header") -> bool:
        """Whether both hold the same values, at whatever width."""
        return (self.magic, self.geometry) == (other.magic, other.geometry)

    @property
    def vocabulary(self) -> int:
        return self.geometry[5]

    @property
    def carries(self) -> bool:
        """Whether the model has carried state as well, which lies in files of its own."""
        return self.magic != COLIBRI and self.geometry[3] > 0

    @property
    def elements(self) -> int:
        if self.magic != COLIBRI:
            return self.geometry[1]
        layers, latent, rotary, index_width, indexers, _ = self.geometry
        return layers * (latent + rotary) + indexers * index_width

    @cached_property
    def record(self) -> np.dtype[Any]:
        return np.dtype(
            [("token", "<i4"), ("values", f"<f{self.value_bytes or 4}", (self.elements,))]
        )

    def __str__(self) -> str:
        first, second, third, index_width, indexers, vocabulary = self.geometry
        if self.magic == COLIBRI:
            shape = f"{first} layers, latent {second}, rotary {third}"
            shape += f", {indexers} index keys of {index_width}" if indexers else ""
        else:
            shape = f"{first} planes, {second} values a position, shapes {third:08x}"
        return f"{self.magic}: {shape}, vocabulary {vocabulary}"
