"""How fast this disk gives a model's experts, with nothing else in the way."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from time import perf_counter

from woodstar.pager.disk import IO_THREADS, LARGEST_PIECE
from woodstar.pager.readers import Piece, open_readers
from woodstar.pager.slots import ExpertExtents, all_extents
from woodstar.traces.system import OS_PAGE, Region, round_up


def disk_rate(extents: ExpertExtents, seconds: float = 0.2) -> float:
    """Bytes a second for direct reads of random experts, at the pager's usual queue depth."""
    parts = all_extents(extents)
    size = min(LARGEST_PIECE, round_up(max(part.length for part in parts)))
    memory = Region(IO_THREADS * size, huge=True)
    memory.array[::OS_PAGE] = 0  # fresh memory is slow, and that is not the disk's doing
    (reader,) = open_readers("direct", parts, ())

    def read_for_a_while(thread: int) -> int:
        total = 0
        while not total or perf_counter() < began + seconds:
            part = random.choice(parts)
            offset, length = part.offset // OS_PAGE * OS_PAGE, min(size, part.length)
            total += reader.read(Piece(part.path, offset, length, memory, thread * size))
        return total

    with closing(reader), ThreadPoolExecutor(IO_THREADS) as threads:
        began = perf_counter()
        return sum(threads.map(read_for_a_while, range(IO_THREADS))) / (perf_counter() - began)
