"""Files worked out from a checkpoint, kept in the user's cache folder to make later starts quick.

Invariant: an entry is named by the status of every file that it came from and ends in a checksum,
so a stale or damaged one is never used. A cache that cannot be written costs only time.
"""

import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs
import xxhash


def remember(kind: str, origins: Iterable[Path], build: Callable[[], bytes]) -> bytes:
    """What `build` returns, or returned last time. Change `kind` when its meaning changes."""
    statuses = [origin.stat() for origin in origins]
    key = [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in statuses]
    folder = platformdirs.user_cache_path("woodstar") / "derived"
    path = folder / f"{kind}-{xxhash.xxh3_128_hexdigest(repr(key).encode())}"
    with suppress(OSError):
        entry = path.read_bytes()
        if xxhash.xxh3_64_digest(value := entry[:-8]) == entry[-8:]:
            return value
    value = build()
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            draft = Path(staging, path.name)
            draft.write_bytes(value + xxhash.xxh3_64_digest(value))
            draft.replace(path)
    return value
