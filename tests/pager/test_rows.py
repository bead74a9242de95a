import os

import numpy as np
import pytest

from tests.pager.experts import listen
from tests.pager.test_accounting import cold, second_time  # noqa: F401
from woodstar.pager import rows
from woodstar.pager.formats.tensors import Extent
from woodstar.pager.pager import Pager
from woodstar.pager.rows import RowTable
from woodstar.traces.errors import WoodstarError
from woodstar.traces.events import EmbeddingRead, Read, Span


def write_table(folder, row_bytes, shard_rows):
    """The table and its rows. No shard is aligned, and each ends its file."""
    random, shards = np.random.default_rng(row_bytes), []
    values = random.integers(0, 256, (sum(shard_rows), row_bytes), np.uint8)
    for index, shard in enumerate(np.split(values, np.cumsum(shard_rows)[:-1])):
        path = folder / f"{row_bytes}-{index}"
        path.write_bytes(bytes(77) + shard.tobytes())
        shards.append(Extent(path, 77, shard.size))
    return RowTable(tuple(shards), row_bytes), values


def read(pager, wanted):
    """The rows of each table, all asked for at once. Every column has an offset of its own."""
    asked = []
    for table, numbers in wanted:
        offsets = np.arange(numbers.shape[1]) << 20
        asked.append(pager.rows.ask(table, (numbers - offsets).astype(np.int32), offsets))
    pager.rows.finish()
    return [found[order] for found, order in asked]


@pytest.mark.parametrize("how", [{}, {"reader": "mmap"}, {"read_limit": 1e11}], ids=str)
def test_rows_come_right_through_shards_loads_and_a_crowded_cache(tmp_path, monkeypatch, how):
    monkeypatch.setattr(rows, "CACHE_BYTES", 30_000)
    shapes = {90: (700, 1, 900), 8: (3000,), 5000: (20, 30)}
    tables = dict(write_table(tmp_path, *shape) for shape in shapes.items())
    random = np.random.default_rng(0)
    with Pager({}, 0, tables=list(tables), **how) as pager:
        for count in 400, 1, 3, 40, 1, 400:
            numbers = {t: random.integers(0, len(v), (count, 4)) for t, v in tables.items()}
            for table, values in tables.items():
                numbers[table][0, :2] = 0, len(values) - 1
            pager.begin_step([Span(1, "decode", 1), Span(2, "prefill", count - 1)])
            found = read(pager, numbers.items())
            pager.end_step()
            for (table, values), own in zip(tables.items(), found, strict=True):
                assert np.array_equal(own, values[numbers[table].ravel()])


def test_a_row_is_read_once_for_its_first_request_and_bytes_agree_with_the_os(cold):  # noqa: F811
    table = RowTable((Extent(cold.path, 4096, 4096 * 1000),), 1024)

    def run():
        with Pager({}, 0, tables=[table]) as pager, listen(pager, EmbeddingRead, Read) as events:
            for _ in range(2):
                pager.begin_step([Span(n, "decode", 1) for n in (1, 2, 3)])
                read(pager, [(table, np.array([[5, 900], [900, 5], [5, 3000]]))])
                pager.end_step()
        return pager.hooks.totals, events

    counted, (totals, events) = second_time(run)
    assert [totals.request(n).embedding_bytes_read for n in (1, 2, 3)] == [8192, 0, 4096]
    assert totals.overall().physical_bytes_read == counted == 3 * 4096
    assert {type(event) for event in events} == {EmbeddingRead}  # which tells no row's place


def test_a_changed_file_and_a_row_outside_are_refused(tmp_path):
    table, _ = write_table(tmp_path, 90, (2000,))
    with Pager({}, 0, tables=[table]) as pager:
        with pytest.raises(IndexError):
            read(pager, [(table, np.array([[2000]]))])
        os.truncate(table.shards[0].path, 5000)
        for _ in range(2):
            with pytest.raises(WoodstarError, match="was changed while in use"):
                read(pager, [(table, np.arange(2000)[None])])


def test_a_step_that_fails_leaves_no_read_to_write_into_its_arrays(tmp_path):
    table, values = write_table(tmp_path, 90, (2000,))
    with Pager({}, 0, tables=[table]) as pager:
        pager.begin_step([Span(1, "decode", 1)])
        left, _ = pager.rows.ask(table, np.array([[5, 1900]], np.int32), np.zeros(2, np.int64))
        pager.end_step(finished=False)
        left[:] = 0
        assert np.array_equal(read(pager, [(table, np.array([[1900, 7]]))])[0], values[[1900, 7]])
        assert not left.any()
