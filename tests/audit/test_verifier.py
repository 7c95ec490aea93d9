import copy
import random
import tracemalloc

import pytest

from tests.audit.logs import Log, Record, altered, edited, event, named
from toolbus_consumers import chains
from toolbus_consumers.history import History, Met
from toolbus_consumers.verifier import Verifier
from toolbus_schemas.audit import AUDIT_BATCH, AUDIT_EVENT, AUDIT_HEAD, Chain

log = Log()


def verify(values, start=0, keys=None):
    verifier = Verifier(keys or log.keys, "f")
    for offset, value in enumerate(values, start):
        verifier.feed(Record(value, offset))
    return verifier.report()


def test_says_how_far_each_chain_is_proven():
    report = verify(log.chain(closed=True) + log.chain(2))
    assert report.ok and report.events == 21
    assert [str(chain) for chain in report.chains] == [
        "events 0 to 14 proven; closed",
        "events 0 to 5 proven; open, so a missing end would not show",
    ]


def test_a_chain_that_only_stopped():
    assert [str(chain) for chain in verify(log.chain(0, closed=True)).chains] == ["no events proven; closed"]


FORGED = AUDIT_EVENT.encode(event(user="mallory"))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda events: [events[0], FORGED, events[2]], [("altered", 4, 4)]),
        (lambda events: [events[0], b"junk", events[2]], [("altered", 4, 4)]),
        (lambda events: events[1:], [("removed", 3, 3)]),
        (lambda events: events[:2], [("removed", 5, 5)]),
        (lambda events: [events[1], events[0], events[2]], [("reordered", 3, 3)]),
        (lambda events: [events[0], FORGED, *events[1:]], [("forged", None, None)]),
        (lambda events: events + [b""] * 5000, [("forged", None, None)]),
        (lambda events: [*events, events[0]], []),
    ],
)
def test_names_the_damaged_event_of_a_batch(change, expected):
    values = log.chain()
    values[1] = edited(values[1], change)
    report = verify(values)
    assert named(report) == expected
    assert report.chains[0].intact == (not expected)


def test_only_genuine_events_come_out():
    value = log.sign(Chain("f"), [event(user="a"), event(user="b"), event(user="c")])
    events = Verifier(log.keys, "f").feed(Record(altered(value, 1, user="x")))
    assert [one["user"] for one in events] == ["a", "c"]


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ([0, 1, 3, 4], [("removed", 6, 8)]),
        ([2, 3, 4], [("removed", 0, 5)]),
        ([0, 1, 2, 3, 5], [("removed", 12, 14)]),
        ([0, 2, 1, 3], [("reordered", 3, 5)]),
        ([1, 0, 2], [("reordered", 0, 2)]),
        ([0, 4, 2], [("removed", 3, 5), ("reordered", 6, 8), ("removed", 9, 11)]),
        ([0, 1, 1, 2, 0, 3, 4, 5, 2, 5], []),
    ],
)
def test_names_removed_and_reordered_batches(order, expected):
    values = log.chain(closed=True)
    assert named(verify([values[index] for index in order])) == expected


def test_a_head_cannot_be_changed():
    values = log.chain(3)
    batch = AUDIT_BATCH.decode(values[2])
    head = AUDIT_HEAD.encode(AUDIT_HEAD.decode(batch["head"]) | {"last": True})
    report = verify([*values[:2], AUDIT_BATCH.encode(batch | {"head": head})])
    assert named(report) == [("forged", None, None)]
    assert not report.chains[0].closed


def test_other_keys_other_fleets_and_junk():
    report = verify([Log().chain(1)[0], log.sign(Chain("other"), [event()]), b"junk", None])
    assert [finding.kind for finding in report.findings] == [
        "unknown_key",
        "forged",
        "unreadable",
        "unreadable",
    ]
    assert report.events == 0 and not report.chains


def test_a_second_history_breaks_the_link():
    chain = Chain("f")
    fork = copy.copy(chain)
    values = [log.sign(fork, [event()]), log.sign(chain, [event()]), log.sign(chain, [event()])]
    assert named(verify([values[0], values[2]])) == [("broken_link", 1, 1)]


@pytest.mark.parametrize("sizes", [[3], [2], [5], [3, 3], [3] + [1] * 300])
def test_a_second_history_is_not_taken_for_a_copy(sizes):
    values, [other] = log.forked(sizes, [3])
    report = verify([*values, values[1], other])
    assert named(report) == [("broken_link", 1, 1)] and not report.chains[0].intact


def test_a_second_history_shows_without_the_batch_where_it_left():
    values, others = log.forked([4, 4], [2, 1])
    assert named(verify([*values, others[1]])) == [("broken_link", 3, 3)]


def test_a_bounded_history_forgets_the_oldest():
    history, spans = History(2), [chains.Span(n, n + 1, b"", bytes([n]), "") for n in range(3)]
    for span in spans:
        history.add("c", span)
    assert [history.meet("c", span) for span in spans] == [Met.NEW, Met.COPY, Met.COPY]


def test_key_rotation_in_the_middle_of_a_chain():
    rotating, chain = Log(), Chain("f")
    before = rotating.sign(chain, [event()])
    rotating.rotate()
    assert verify([before, rotating.sign(chain, [event()])], keys=rotating.keys).ok


def test_retention_is_no_alarm_but_hides_no_later_removal():
    values = log.chain(8)
    report = verify(values[3:], start=3)
    assert report.ok and "events 9 to 23 proven; earlier ones not here" in str(report.chains[0])
    assert verify([values[0], *values[3:]], start=3).chains[0].first == 9
    assert named(verify(values[3:5] + values[6:], start=3)) == [("removed", 15, 17)]


@pytest.mark.parametrize("seed", range(20))
def test_crashes_and_copies_give_no_false_alarm(seed):
    chance = random.Random(seed)
    waiting = [log.chain(chance.randint(1, 8), 2, closed=chance.random() < 0.5) for _ in range(4)]
    values = []
    while waiting := [chain for chain in waiting if chain]:
        values.append(chance.choice(waiting).pop(0))
        if chance.random() < 0.2:
            values.append(chance.choice(values))
    assert verify(values).ok


def test_retention_at_any_record_gives_no_false_alarm():
    batches = log.chain(8, closed=True)
    values = [batches[index] for index in (0, 1, 1, 2, 3, 1, 4, 5, 4, 5, 6, 7, 8, 0)]
    assert [start for start in range(len(values)) if not verify(values[start:], start).ok] == []


def test_no_change_of_one_byte_goes_unseen():
    first, value, last = log.chain(3, 1)
    for index in range(len(value)):
        damaged = value[:index] + bytes([value[index] ^ 1]) + value[index + 1 :]
        assert not verify([first, damaged, last]).ok, index


def test_memory_does_not_grow_with_a_chain():
    values, verifier = log.chain(600, 1), Verifier(log.keys, "f")
    tracemalloc.start()
    for offset, value in enumerate(values):
        verifier.feed(Record(value, offset))
        if offset == 100:
            early = tracemalloc.get_traced_memory()[0]
    grown = tracemalloc.get_traced_memory()[0] - early
    tracemalloc.stop()
    assert grown < 20_000 and verifier.report().ok


def test_holes_past_the_cap_are_still_named(monkeypatch):
    monkeypatch.setattr(chains, "MAX_SPANS", 3)
    assert named(verify(log.chain(20, 1)[::2])) == [("removed", n, n) for n in range(1, 19, 2)]
