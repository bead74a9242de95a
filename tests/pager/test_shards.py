"""More shards than the process may hold open."""

import os
import resource
import shutil
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

from tests.pager.experts import Experts, row
from tests.support import tiny
from tests.support.command import finish, start
from tests.support.containers import write_safetensors
from woodstar.pager.pager import Pager
from woodstar.traces.errors import WoodstarError

SHARDS = 282


@contextmanager
def descriptors_to_spare(count):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + count, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """A model in one file, the same in 282 shards, and a mirror of those."""
    whole, root = tiny.safetensors(num_hidden_layers=2, num_local_experts=96), tmp_path_factory
    tensors, folder = load_file(whole / "model.safetensors"), root.mktemp("shards")
    write_safetensors(folder, tensors, SHARDS)
    shutil.copytree(whole, folder, ignore=lambda *_: ["model.safetensors"], dirs_exist_ok=True)
    return whole, folder, shutil.copytree(folder, root.mktemp("drive") / "mirror")


@pytest.mark.parametrize(("reader", "limits"), [("direct", (256, 1024)), ("mmap", (64, 64))])
def test_282_shards_and_their_mirror_run_under_a_low_limit(sharded, reader, limits):
    whole, folder, mirror = sharded
    asking = "--ids", "1,2,3,4,5,6,7,8", "--max-tokens", 8, "--seed", 0, "--threads", 1, "--json"
    paging = "--reader", reader, "--expert-cache", "1MiB", "--mirror", mirror
    limited = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits)}
    result = finish(start("run", folder, *asking, *paging, **limited)).json
    assert result["choices"] == finish(start("run", whole, *asking)).json["choices"]


@pytest.mark.parametrize("reader", ["direct", "mmap"])
@pytest.mark.parametrize("change", ["replace", "remove"])
def test_a_shard_that_is_not_held_open_never_gives_other_weights(tmp_path, reader, change):
    shards = [Experts.write(tmp_path / f"{n}.bin", [9000], 2, first_layer=n) for n in range(30)]
    extents, last = {n: shard.extents[n] for n, shard in enumerate(shards)}, shards[-1]
    with descriptors_to_spare(20), Pager(extents, last.share(1), reader=reader) as pager:
        for layer, shard in enumerate(shards):
            shard.step(pager, {layer: row(0)})
        status = last.path.stat()
        last.path.rename(tmp_path / "old")
        if change == "replace":
            last.path.write_bytes(np.zeros_like(last.data))
            os.utime(last.path, ns=(status.st_atime_ns, status.st_mtime_ns))
        with pytest.raises(WoodstarError, match=r"29\.bin(: No such file| was changed)"):
            last.step(pager, {29: row(1)})
