import pytest

from tests.kv.support import GQA, RECURRENT, assert_valid, feed, ids
from woodstar.kv.keys import content_key, tainted_key
from woodstar.kv.pool import PagePool
from woodstar.kv.prefix import Divergence, PrefixCache


def cache_with(layout, *sequences, pages=400):
    cache = PrefixCache(PagePool(layout, pages))
    for keys in sequences:
        run(cache, keys)
    return cache


def run(cache, keys):
    """Serve a prompt. Returns how much of it was cached."""
    state = cache.match(keys)
    cached = len(state)
    assert_valid(feed(state, keys[cached:]))
    cache.insert(state)
    state.release()
    cache.check()
    return cached


@pytest.mark.parametrize("position", [0, 1, 31, 32, 33, 64, 99])
def test_an_edit_pays_from_the_exact_token(position):
    keys = ids(100)
    assert run(cache_with(GQA, keys), [*keys[:position], 0, *keys[position:]]) == position


def test_a_repeated_prompt_still_feeds_its_last_token_and_takes_no_more_memory():
    cache = cache_with(GQA, ids(64))
    assert run(cache, ids(64)) == 63
    assert cache.pool.used_pages == 2


def test_a_growing_conversation_holds_each_page_once():
    cache, keys = cache_with(GQA), ids(100)
    assert [run(cache, keys[:end]) for end in (10, 20, 50, 100)] == [0, 10, 20, 50]
    assert cache.pool.used_pages == 4


def test_side_requests_leave_the_chat_in_place():
    chat = ids(100)
    cache = cache_with(GQA, chat, *([*chat[:5], *ids(20, seed)] for seed in range(1, 60)))
    assert run(cache, [*chat, 1]) == 100


def test_divergence_names_the_place_and_what_stood_there():
    keys = ids(40)
    cache = cache_with(GQA, keys)
    assert cache.divergence([*keys[:30], 0, 0]) == Divergence(30, tuple(keys[30:]))
    assert cache.divergence([*keys[:32], 0, 0]) == Divergence(32, tuple(keys[32:]))
    assert [cache.divergence(each) for each in ([*keys, 1], keys[:9], [0])] == [None] * 3


def test_eviction_takes_the_end_of_the_least_recently_used_and_spares_what_runs():
    old, new, running = ids(96, 1), ids(96, 2), ids(96, 3)
    cache = cache_with(GQA, running, new, old)
    state = cache.match([*running, 0])
    cache.match(old).release()
    cache.match(new).release()
    assert (cache.idle_pages, cache.evict(2)) == (6, 2)
    assert [cache.lookup([*keys, 0]) for keys in (old, new, running)] == [32, 96, 96]
    assert cache.evict(100) == 4
    assert_valid(state)
    cache.check([state])


def test_carried_state_goes_back_to_the_nearest_snapshot_or_starts_over():
    keys = ids(100)
    cache = cache_with(RECURRENT, keys[:20], keys[:64], keys[:70], keys)
    edits = {at: cache.lookup([*keys[:at], 0, 0]) for at in (19, 20, 63, 64, 69, 99, 100)}
    assert edits == {19: 0, 20: 20, 63: 20, 64: 64, 69: 64, 99: 70, 100: 100}
    assert run(cache, keys) == 70


def test_a_clip_is_reused_by_its_content_and_tainted_input_never():
    def prompt(key):
        return [*ids(40), key, *ids(40, 1)]

    cache = cache_with(GQA, prompt(content_key(5, b"clip")), prompt(tainted_key(5)))
    keys = content_key(5, b"clip"), content_key(5, b"other"), tainted_key(5), 5
    assert [run(cache, prompt(key)) for key in keys] == [80, 40, 40, 40]


def test_state_that_is_not_exact_is_offered_to_nobody():
    cache = cache_with(GQA)
    state = feed(cache.match([0]), ids(40))
    state.exact = False
    cache.insert(feed(state.fork(), [1]))
    assert cache.lookup(ids(40)) == 0


def test_the_integrity_check_sees_a_leak():
    cache = cache_with(GQA, ids(40))
    forgotten = cache.match(ids(40))
    with pytest.raises(AssertionError, match=r"pages leaked: \[0, 1\]"):
        cache.check()
    cache.check([forgotten])
