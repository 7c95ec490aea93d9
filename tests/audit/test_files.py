import json
import os
import random

import pytest

from tests.audit.logs import HOSTILE, Log, event, named, toolbus
from toolbus_consumers import files
from toolbus_schemas.audit import Chain

log = Log()


@pytest.fixture
def verify(tmp_path):
    def run(*contents, whole=False):
        paths = [tmp_path / f"{number}.jsonl" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else joined(content))
        return files.verify_files(paths, log.keys, whole)

    return run


def joined(lines):
    return b"".join(line + b"\n" for line in lines)


@pytest.mark.parametrize("seed", range(5))
def test_files_may_overlap_and_come_in_any_order(verify, seed):
    values = log.chain(10, closed=True)
    parts = [values[:3], values[2:5] + values[7:9], values[5:7], values[9:]]
    random.Random(seed).shuffle(parts)
    report = verify(*map(log.lines, parts), whole=True)
    assert report.ok and str(report.chains[0]) == "events 0 to 29 proven; closed"


def test_a_missing_file_is_named_unless_it_is_the_oldest(verify):
    a, b, c = (log.lines([value]) for value in log.chain(3))
    assert named(verify(c, a)) == [("removed", 3, 5)]
    assert verify(b, c).ok
    assert named(verify(b, c, whole=True)) == [("removed", 0, 2)]
    assert named(verify(b + a + c)) == [("reordered", 0, 2)]


def test_a_second_history_shows_in_another_file_even_if_cut_short(verify):
    first, second = map(log.lines, log.forked([3], [3]))
    for other in (second, second[:-1], joined(second)[:-20]):
        assert named(verify(first, other)) == [("broken_link", 1, 1)]


def test_a_file_as_editors_and_jq_save_it(verify):
    lines = log.lines([log.sign(Chain("f"), [event(tool=HOSTILE), event(user="Zoë", args="x" * 9000)])])
    spaced = [json.dumps(json.loads(line), sort_keys=True, ensure_ascii=False).encode() for line in lines]
    for form in (lines, spaced):
        report = verify(b"\xef\xbb\xbf" + b"\r\n\r\n".join(form))
        assert report.ok and report.events == 2 and not report.notes


def changes(node):
    """Each document that differs from `node` in one place."""
    if isinstance(node, dict):
        yield node | {"extra": 1}
        for key, value in node.items():
            yield {name: other for name, other in node.items() if name != key}
            yield from (node | {key: changed} for changed in changes(value))
    elif isinstance(node, list):
        yield [*node, "x"]
    else:
        yield "x" + node if isinstance(node, str) else int(node) if isinstance(node, bool) else node + 1


@pytest.mark.parametrize("index", [0, 1])
def test_every_field_that_a_reader_sees_is_covered(verify, index):
    lines = log.lines([log.sign(Chain("f"), [event(resources=["order:1"])])])
    for changed in changes(json.loads(lines[index])):
        assert not verify([*lines[:index], json.dumps(changed).encode(), *lines[index + 1 :]]).ok, changed


def other_user(line):
    return line.replace(b'"u1"', b'"u2"')


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda s: [*s[:2], other_user(s[2]), *s[3:]], [("altered", 1, 1)]),
        (lambda s: [*s[:2], b'{"status_code":"FORBIDDEN",' + s[2][1:], *s[3:]], [("altered", 1, 1)]),
        (lambda s: [*s[:2], s[2][:50], *s[3:]], [("altered", 1, 1)]),
        (lambda s: s[:2] + s[3:], [("removed", 1, 1)]),
        (lambda s: s[:-1], [("removed", 5, 5)]),
        (lambda s: [s[0], s[2], s[1], *s[3:]], [("reordered", 0, 0)]),
        (lambda s: [*s, other_user(s[-1])], [("forged", None, None)]),
        (lambda s: [*s, b'{"class_uid":6003}'], [("forged", None, None)]),
        (lambda s: [s[1], *s], [("forged", None, None)]),
        (lambda s: [b"[" * 5000, *s], [("unreadable", None, None)]),
        (lambda s: [b"x" * (2 * files.MAX_LINE_BYTES + 5), *s], [("unreadable", None, None)]),
        (lambda s: [*s, b'{"class_uid":2004,"message":"all is well"}'], [("alert", None, None)]),
        (lambda s: [*s, s[-1]], []),
    ],
)
def test_names_the_damaged_line(verify, change, expected):
    assert named(verify(change(log.lines(log.chain(2))))) == expected


def test_a_kill_at_any_byte_is_no_alarm(verify):
    values = log.chain(3, 2)
    written, again = joined(log.lines(values[:2])), log.lines(values[1:])
    ends = [index for index, byte in enumerate(written) if byte == 10]
    for cut in {*range(ends[2], len(written), 97), *(end + near for end in ends[2:] for near in range(4))}:
        for contents in ([written[:cut], again], [written[:cut] + joined(again)]):
            report = verify(*contents, whole=True)
            assert report.ok and report.chains[0].end == 6, cut
    before_restart = verify(written[:-20])
    assert before_restart.ok and before_restart.chains[0].end == 2
    assert "0.jsonl:6 was cut off" in before_restart.notes[0]


def test_a_restart_may_write_on_behind_a_torn_line(verify):
    values = log.chain(3)
    report = verify(joined(log.lines(values[:2]))[:-20] + joined(log.lines(values[1:])))
    assert report.ok and report.chains[0].end == 9 and len(report.notes) == 1


def test_a_restart_may_write_on_behind_half_a_batch(verify):
    values = log.chain(3)
    half = log.lines(values[:2])[:-1]
    assert verify(joined([*half, *log.lines(values[1:])])).ok
    assert named(verify(joined([*half, *log.lines(values[2:])]))) == [("removed", 5, 5)]


def test_a_forged_line_cannot_pass_for_a_torn_one(verify):
    first, second = (log.lines([value]) for value in log.chain(2))
    forged = other_user(first[1])
    assert not verify(joined(first) + forged + b" x").ok
    assert not verify(joined(first) + forged + joined(second)).ok


def test_a_torn_line_hides_no_removal(verify):
    values = log.chain(3)
    assert named(verify(joined(log.lines(values[:2]))[:-20], log.lines(values[2:]))) == [("removed", 3, 5)]


def test_the_command_needs_only_the_public_keys(tmp_path):
    env = os.environ | {"TOOLBUS_AUDITOR_KEYS": str(log.save_keys(tmp_path / "auditor.json"))}
    lines, path = log.lines(log.chain(2, closed=True)), tmp_path / "a.jsonl"
    path.write_bytes(joined(lines))
    good = toolbus("audit", "verify", tmp_path, env=env)
    assert good.returncode == 0 and "events 0 to 5 proven; closed" in good.stdout, good.stderr

    path.write_bytes(joined([lines[0], other_user(lines[1]), *lines[2:]]))
    bad = toolbus("audit", "verify", path, "--json", env=env)
    [finding] = json.loads(bad.stdout)["findings"]
    assert (bad.returncode, finding["kind"], finding["where"]) == (1, "altered", f"{path}:2")
