"""The header of a safetensors file: an 8-byte length, then JSON that places each tensor."""

import json
from collections.abc import Iterator
from typing import Any

from woodstar.pager.formats.headers import Source, refuse_lfs_pointer
from woodstar.pager.formats.tensors import Extent, Tensor

MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def read_tensors(source: Source) -> list[Tensor]:
    start = source.read(0, 32)
    refuse_lfs_pointer(source.path, start)
    source.require(9)
    length = int.from_bytes(start[:8], "little")
    if length > MAX_HEADER_BYTES or start[8:9] != b"{":
        raise source.fault(f"is not a safetensors file: it claims a header of {length:,} bytes")
    source.require(8 + length)
    try:
        entries = json.loads(source.read(8, length))
    except (ValueError, RecursionError) as error:
        raise source.fault(f"is damaged: its header is not JSON ({error})") from None
    entries.pop("__metadata__", None)
    return list(_tensors(source, entries, 8 + length))


def _tensors(source: Source, entries: dict[str, Any], data_start: int) -> Iterator[Tensor]:
    """Experts repeat a few types and shapes, so each is checked once, and then only places are."""
    checked: dict[tuple[object, ...], Tensor] = {}
    for name, entry in entries.items():
        try:
            like = checked[entry["dtype"], *entry["shape"]]
            (begin, end), length = entry["data_offsets"], like.extent.length
            whole = {type(begin), type(end), *map(type, entry["shape"])} == {int}  # not 2.0
            fits = whole and 0 <= begin == end - length
        except (KeyError, OverflowError, TypeError, ValueError):
            fits = False
        if fits and data_start + begin + length <= source.size:
            extent = Extent(source.path, data_start + begin, length)
            yield Tensor(name, like.format, like.shape, extent)
        else:
            tensor = _tensor(source, name, entry, data_start)
            checked[tensor.format, *tensor.shape] = tensor
            yield tensor


def _tensor(source: Source, name: str, entry: Any, data_start: int) -> Tensor:
    match entry:
        case {"dtype": str(format), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and 0 <= number < 2**63 for number in (*shape, begin, end)
        ):
            tensor = source.tensor(name, format, shape, data_start + begin)
            if tensor.extent.length == end - begin:
                return tensor
    raise source.fault(f"is damaged: the type, shape and offsets of {name!r} do not agree")
