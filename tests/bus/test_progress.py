from hypothesis import given, settings
from hypothesis import strategies as st

from toolbus_schemas.bus.membership import assign
from toolbus_schemas.bus.progress import MAX_METADATA, Checkpoint, Progress

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)
steps = st.lists(
    st.tuples(st.sampled_from(["fetch", "finish", "finish", "restart"]), st.integers(1, 12)), max_size=60
)


@seeded
@given(steps, st.sets(st.integers(0, 80)), st.sampled_from([MAX_METADATA, 20, 0]))
def test_no_record_is_lost_and_none_is_repeated_that_the_commit_had_room_for(steps, gaps, limit):
    log = [offset for offset in range(100) if offset not in gaps]
    progress, position, running, finished = Progress(Checkpoint()), 0, [], set()

    def fetch(count):
        nonlocal position
        offsets = [offset for offset in log if offset >= position][:count]
        if offsets:
            position = progress.wanted(offsets[-1] + 1)
            running.extend(progress.admit(offsets))

    for action, number in [*steps, ("restart", 0), ("fetch", 100)]:
        if action == "fetch":
            fetch(number)
        elif action == "finish" and running:
            offset = running.pop(number % len(running))
            progress.unfinished.discard(offset)
            finished.add(offset)
        elif action == "restart":
            checkpoint = progress.checkpoint(limit)
            assert len(checkpoint.metadata) <= limit
            progress, position = Progress(checkpoint), checkpoint.offset
            running.clear()
        assert progress.unfinished == set(running)
        if limit == MAX_METADATA:
            assert not finished.intersection(running)
            assert gaps or progress.lag(100) == 100 - len(finished)

    assert finished.union(running) == set(log)
    progress.unfinished.clear()
    assert progress.checkpoint() == Checkpoint(100)


def test_the_longest_ranges_are_kept_when_not_all_fit():
    progress = Progress(Checkpoint())
    progress.admit(list(range(100_000)))
    progress.unfinished.intersection_update(range(0, 20_000, 2))
    checkpoint = progress.checkpoint()
    assert MAX_METADATA / 2 < len(checkpoint.metadata) <= MAX_METADATA
    assert (checkpoint.offset, checkpoint.ranges()[-1]) == (0, (19_999, 100_000))


def test_the_format_of_the_metadata():
    assert Checkpoint.of(16, [(17, 20), (22, 300)]) == (16, "tb1:10:1+3,2+116,")


def test_metadata_that_is_not_for_this_offset_skips_nothing():
    assert Checkpoint(16, "tb1:10:1+3,").ranges() == [(17, 20)]
    for checkpoint in [
        Checkpoint(2, "tb1:10:1+3,"),
        Checkpoint(16, "tb2:10:1+3,"),
        Checkpoint(16, "by hand"),
    ]:
        assert checkpoint.ranges() == []


@seeded
@given(
    st.integers(1, 30), st.dictionaries(st.text("abc", max_size=3), st.sets(st.integers(0, 40)), min_size=1)
)
def test_shares_are_even_and_complete_and_a_newcomer_moves_only_its_own(partitions, owned):
    shares = assign(partitions, owned)
    sizes = [len(share) for share in shares.values()]
    assert sorted(number for share in shares.values() for number in share) == list(range(partitions))
    assert max(sizes) - min(sizes) <= 1

    later = assign(partitions, shares | {"newcomer": []})
    assert all(set(later[member]) <= set(share) for member, share in shares.items())
