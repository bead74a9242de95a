from threading import Event as Flag
from threading import Thread

from woodstar.traces import hooks as module
from woodstar.traces import totals
from woodstar.traces.events import NO_REQUEST, Hashed, Hit, KvLoad, KvReuse, KvSave, Route
from woodstar.traces.hooks import Hooks
from woodstar.traces.totals import Counts

ROUTE = Route(0, 1, "decode", 2, 3, [4, 5, 6], [4, 6], [5])


def test_subscribers_get_their_kinds_in_order_from_when_they_subscribe():
    hooks, everything, hits = Hooks(), [], []
    hooks.emit(KvReuse(0, 1))
    hooks.subscribe(everything.append)
    hooks.subscribe(hits.append, Hit)
    events = [KvReuse(1, 5), ROUTE, KvSave(1, 2, 3, 0.1)]
    for event in events:
        hooks.emit(event)
    hooks.close()
    hooks.emit(KvReuse(2, 1))
    assert everything == events
    assert [(hit.request, hit.layer, hit.expert) for hit in hits] == [(1, 2, 4), (1, 2, 6)]


def test_the_last_events_arrive_without_any_further_call(monkeypatch):
    monkeypatch.setattr(module, "FLUSH_INTERVAL_S", 0.02)
    hooks, arrived = Hooks(), Flag()
    with hooks.subscribe(lambda event: event.request and arrived.set(), KvReuse):
        hooks.emit(KvReuse(0, 1))
        hooks.emit(KvReuse(1, 1))
        assert arrived.wait(60)


def test_a_subscriber_that_raises_harms_nobody_and_is_logged_once(caplog):
    hooks, seen = Hooks(), []
    with hooks.subscribe(lambda _: 1 / 0) as faulty, hooks.subscribe(seen.append):
        for _ in range(3):
            hooks.emit(ROUTE)
    assert faulty.errors == len(seen) == 3
    assert caplog.text.count("ZeroDivisionError") == 1


def test_a_stuck_subscriber_loses_its_own_events_and_nothing_else():
    hooks, go_on, seen = Hooks(), Flag(), []
    with hooks.subscribe(lambda event: (go_on.wait(), seen.append(event))) as stuck:
        for _ in range(3 * module.BACKLOG_BATCHES):
            hooks.emit(KvReuse(0, 1))
            hooks.flush()
        assert hooks.totals.overall().kv_tokens_reused == 3 * module.BACKLOG_BATCHES
        go_on.set()
    assert stuck.dropped >= module.BACKLOG_BATCHES
    assert stuck.dropped + len(seen) == 3 * module.BACKLOG_BATCHES


def test_no_event_is_lost_between_threads(monkeypatch):
    monkeypatch.setattr(module, "FLUSH_INTERVAL_S", 0.001)
    hooks = Hooks()

    def emit(request):
        for _ in range(3000):
            hooks.emit(KvLoad(request, 1, 2, 0.0))

    threads = [Thread(target=emit, args=(request,)) for request in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [hooks.totals.request(request).kv_bytes_read for request in range(4)] == [6000] * 4


def test_old_requests_are_forgotten_but_stay_in_the_overall_sums(monkeypatch):
    monkeypatch.setattr(totals, "REQUESTS_KEPT", 3)
    hooks = Hooks()
    for request in range(NO_REQUEST, 9):
        hooks.emit(KvSave(request, 1, 10, 0.0))
    assert list(hooks.totals.by_request) == [6, 7, 8]
    assert hooks.totals.overall().kv_bytes_written == 100


def test_hashing_counts_as_background_and_not_as_paging():
    hooks = Hooks()
    hooks.emit(Hashed(NO_REQUEST, 1000, 4096))
    expected = Counts(hashed_bytes_read=1000, physical_bytes_read=4096)
    assert hooks.totals.by_phase["idle"] == hooks.totals.overall() == expected
