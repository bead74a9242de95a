"""Models on the Hugging Face Hub: downloads into its usual cache, and headers by range request.

Only data is fetched: weights, JSON, templates and vocabularies, never code or pickles. Small files
come first, so a snapshot whose weights are complete is complete.
"""

import io
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_download, hf_hub_url
from huggingface_hub.hf_api import RepoSibling
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status
from tqdm import tqdm

from woodstar.pager.headers import Source
from woodstar.runtime.checkpoint import naming
from woodstar.runtime.checkpoint.checkpoint import Checkpoint, from_disk, from_sources
from woodstar.traces.errors import WoodstarError

TIMEOUT_S = 15
SPARE_BYTES = 256 << 20  # a download leaves this much of the disk free
SETTINGS = ("config.json", "generation_config.json", naming.INDEX)
TEXT_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "tiktoken.model",
    "tokenizer.json",
)


class Unreachable(WoodstarError):
    """The Hub gave no answer, as opposed to a refusal."""


def open_repo(
    title: str,
    name: str,
    quant: str | None,
    cache: Path,
    weights: bool,
    progress: Callable[[str, int, int], None] | None,
) -> Checkpoint:
    with _hub_errors(name):
        repo = _Repo(name, cache)
        if quant is None and naming.holds_safetensors(repo.files):
            repo.download([file for file in SETTINGS + TEXT_FILES if file in repo.files])
            shards = naming.safetensors_files(repo.snapshot, repo.files)
        else:
            shards = naming.gguf_files(name, repo.files, quant)
        if missing := [shard for shard in shards if shard not in repo.files]:
            raise WoodstarError(f"{name} is incomplete on the Hub: {missing[0]} is missing")
        if not weights:
            with ThreadPoolExecutor(8) as pool:
                return from_sources(title, [repo.source(shard) for shard in shards], {}, pool.map)
        repo.download(shards, progress)
    return from_disk(title, [repo.snapshot / shard for shard in shards])


class _Repo:
    """One revision of a repository, so that a push during a download cannot mix two."""

    def __init__(self, name: str, cache: Path) -> None:
        info = HfApi().model_info(name, files_metadata=True, timeout=TIMEOUT_S)
        self.name, self.revision, self.cache = name, str(info.sha), cache
        self.snapshot = cache / "snapshots" / self.revision
        self.files: Mapping[str, RepoSibling] = {f.rfilename: f for f in info.siblings or ()}

    def source(self, file: str) -> Source:
        return Source(self.snapshot / file, self._size(file), partial(self._read, file))

    def download(
        self, files: list[str], progress: Callable[[str, int, int], None] | None = None
    ) -> None:
        self._check_space(files)
        done, total = 0, sum(map(self._size, files))

        def report(file_bytes: int) -> None:
            if progress:
                progress("download", min(done + file_bytes, total), total)

        for file in files:
            bar: Any = partial(_Bar, report)
            hf_hub_download(self.name, file, revision=self.revision, tqdm_class=bar)
            done += self._size(file)
            report(0)

    def _size(self, file: str) -> int:
        return self.files[file].size or 0

    def _is_cached(self, file: str) -> bool:
        lfs = self.files[file].lfs  # an earlier revision may have brought the same blob
        blob = lfs is not None and (self.cache / "blobs" / lfs.sha256).exists()
        return blob or (self.snapshot / file).exists()

    def _check_space(self, files: list[str]) -> None:
        needed = sum(self._size(file) for file in files if not self._is_cached(file))
        free = shutil.disk_usage(next(path for path in self.snapshot.parents if path.exists())).free
        if needed and needed + SPARE_BYTES > free:
            raise WoodstarError(
                f"{self.name} needs {(needed + SPARE_BYTES) / 1e9:,.1f} GB of disk, and "
                f"{self.cache.parent} has {free / 1e9:,.1f} GB free (HF_HOME moves the cache)"
            )

    def _read(self, file: str, offset: int, length: int) -> bytes:
        length = min(length, self._size(file) - offset)
        if length <= 0:
            return b""
        url = hf_hub_url(self.name, file, revision=self.revision)
        headers = {**build_hf_headers(), "Range": f"bytes={offset}-{offset + length - 1}"}
        with (
            _hub_errors(self.name),
            get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT_S
            ) as response,
        ):
            hf_raise_for_status(response)
            if response.status_code != 206:  # the body would be the whole file
                raise WoodstarError(f"{constants.ENDPOINT} does not serve parts of {file}")
            data: bytes = response.read()
        if len(data) != length:
            raise WoodstarError(f"{constants.ENDPOINT} sent a damaged part of {file}")
        return data


class _Bar(tqdm):  # type: ignore[type-arg]
    """Takes the place of the Hub's progress bar: draws nothing, and reports the bytes so far."""

    def __init__(self, report: Callable[[int], None], **options: Any) -> None:
        super().__init__(initial=options.get("initial", 0), file=io.StringIO(), disable=True)
        self._report = report
        self._counts = options.get("desc") != "Downloading bytes"  # Xet's second bar

    def update(self, n: float | None = 1) -> None:
        self.n += n or 0
        if self._counts:
            self._report(int(self.n))


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise WoodstarError(
            f"{name} is gated: accept its terms on the Hub, then run `hf auth login`"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise WoodstarError(
            f"{name!r} is neither a file or folder here nor a public model on the Hub"
        ) from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        kind = Unreachable if status >= 500 or status == 429 else WoodstarError
        raise kind(f"the Hub answered with status {status} for {name}") from None
    except (errors.HTTPError, errors.LocalEntryNotFoundError, ConnectionError) as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise Unreachable(
            f"{name} is not downloaded, and the Hub is out of reach: {cause}"
        ) from None
