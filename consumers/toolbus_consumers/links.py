"""Whether each batch follows the one before, for a reader that starts in the middle of a partition."""

from collections import OrderedDict, deque
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import NamedTuple

from toolbus_consumers.batches import Seal, authenticate, position
from toolbus_consumers.chains import Span, at_retention_edge, broken_link, removed
from toolbus_consumers.findings import Finding
from toolbus_consumers.history import History, Met
from toolbus_schemas.audit import AUDIT_BATCH
from toolbus_schemas.bus import Record
from toolbus_schemas.bus.kafka import KafkaBus
from toolbus_schemas.framing import Rejected
from toolbus_schemas.keys import KeyFile, Keys

# A chain that is forgotten is looked up again.
_MOST_CHAINS = 4096
# A copy of a batch that is forgotten is shipped again.
_REMEMBERED_BATCHES = 20_000
# Seconds to look back, in turn. An idle executor's previous batch may be days old.
_WINDOWS = (2, 60, 3600, 86400, None)
# Late copies may stand between a batch and the one it follows, but not this many.
_MOST_BATCHES = 256
# A chain's name stands within this many bytes of a record's start.
_NAME_BYTES = 160
# No genuine head is larger, so forged ones cannot fill the memory.
_HEAD_BYTES = 192 * 1024

_Heads = deque[tuple[bytes, bytes]]  # each with its signature


class Link(NamedTuple):
    copy: bool  # this very batch has been seen before, undamaged
    findings: tuple[Finding, ...]


class Links:
    """After a restart or a rebalance, the batch before is not in memory. It is read from the topic,
    so that a hole at just that place is found too, and nothing else is taken for one."""

    def __init__(self, bus: KafkaBus, keys: Keys | KeyFile) -> None:
        self._bus, self._keys = bus, keys
        self._known: OrderedDict[str, Span] = OrderedDict()
        self._history = History(_REMEMBERED_BATCHES)

    async def follow(self, seal: Seal, record: Record, intact: bool) -> Link:
        chain, new = seal.head["chain"], Span.of(seal, position(record))
        known, met = self._known.get(chain), self._history.meet(chain, new)
        findings: tuple[Finding, ...] = (broken_link(chain, new.start, new.where),) if met is Met.FORK else ()
        if known and new.previous == known.tip:
            self._reach(chain, replace(new, batches=known.batches + 1))
        elif not known or new.end > known.end:
            if met is Met.NEW and (known or new.previous):
                findings = await self._explain(seal, new, record, known)
            self._reach(chain, new)
        if met is Met.NEW:
            # Only now, since a look back that fails is tried again.
            self._history.add(chain, new, intact)
        return Link(met is Met.COPY, findings)

    def _reach(self, chain: str, span: Span) -> None:
        self._known[chain] = span
        self._known.move_to_end(chain)
        if len(self._known) > _MOST_CHAINS:
            self._known.popitem(last=False)

    async def _explain(
        self, seal: Seal, new: Span, record: Record, known: Span | None
    ) -> tuple[Finding, ...]:
        chain = seal.head["chain"]
        for window in _WINDOWS:
            since = None if window is None else seal.head["time"] / 1000 - window
            candidates, first_offset = await self._before(record, chain, since)
            earlier = [known] if known else []
            for head, signature in reversed(candidates):
                other = authenticate(head, signature, "", self._keys.current(), seal.head["fleet"])
                if isinstance(other, Seal) and other.head["chain"] == chain:
                    span = Span.of(other, "")
                    if span.tip in (new.previous, new.tip):
                        return ()
                    if span.start < new.end and new.start < span.end:
                        return (broken_link(chain, new.start, new.where),)
                    earlier.append(span)
            if any(span.start >= new.end for span in earlier):
                return ()  # a late batch, whose place was judged when the later one came
            batches = max(len({span.tip for span in earlier}), known.batches if known else 0)
            from_start = any(not span.previous for span in earlier) and not at_retention_edge(batches)
            if first_offset == 0 or from_start or len(candidates) == _MOST_BATCHES:
                break
        end = max((span.end for span in earlier), default=0)
        if earlier and end >= new.start:
            return (broken_link(chain, new.start, new.where),)
        if window is None and first_offset > 0 and at_retention_edge(batches):
            return ()
        return (removed(chain, end, new.start, new.where),)

    async def _before(self, record: Record, chain: str, since: float | None) -> tuple[_Heads, int]:
        """The last heads before this record that name the chain, and the offset that the search began at."""
        found: _Heads = deque(maxlen=_MOST_BATCHES)
        first_offset, name = record.offset, chain.encode()
        async with aclosing(self._bus.scan(record.topic, since)) as scan:
            async for records in scan:
                for other in records:
                    if other.partition == record.partition:
                        first_offset = min(first_offset, other.offset)
                        if other.offset >= record.offset:
                            return found, first_offset
                        if other.value and name in other.value[:_NAME_BYTES]:
                            with suppress(Rejected):
                                batch = AUDIT_BATCH.decode(other.value)
                                found.append((batch["head"][:_HEAD_BYTES], batch["signature"][:64]))
        return found, first_offset
