"""Whether an audit log is whole."""

from collections.abc import Iterable
from dataclasses import dataclass

from toolbus_consumers.batches import Checked, Seal, check_record, position
from toolbus_consumers.chains import ChainReport, ChainState, Span, broken_link
from toolbus_consumers.findings import Finding
from toolbus_consumers.history import History, Met
from toolbus_schemas import topics
from toolbus_schemas.audit import AuditEvent
from toolbus_schemas.bus import Record
from toolbus_schemas.bus.kafka import KafkaBus
from toolbus_schemas.keys import KeyFile, Keys
from toolbus_schemas.settings import AuditSettings

MAX_FINDINGS = 10_000


@dataclass(frozen=True)
class Report:
    events: int  # genuine ones, copies included
    chains: list[ChainReport]
    findings: list[Finding]  # the first MAX_FINDINGS
    finding_count: int
    notes: list[str]

    @property
    def ok(self) -> bool:
        return self.finding_count == 0


class Verifier:
    """Feed each partition's records in order, from the oldest that is kept. Partitions may interleave.

    With `whole`, each chain must start at event 0, unless its partition starts above offset 0.
    """

    def __init__(self, keys: Keys | KeyFile, fleet: str, whole: bool = True) -> None:
        self.keys = keys
        self.notes: list[str] = []
        self._fleet, self._whole = fleet, whole
        self._chains: dict[str, ChainState] = {}
        self._history = History()
        self._cut: dict[int, bool] = {}
        self._findings: list[Finding] = []
        self._finding_count = self._events = 0

    def feed(self, record: Record) -> list[AuditEvent]:
        """Check one record of the audit topic, and return its genuine events."""
        cut = self._cut.setdefault(record.partition, record.offset > 0)
        where = position(record)
        checked = check_record(record.value, where, self.keys.current(), self._fleet)
        self.add(checked, where, record.partition)
        if checked.seal and cut:
            self._chain(checked.seal).cut = True
        return [proven.event for proven in checked.events]

    def add(self, checked: Checked, where: str, source: object) -> None:
        self._events += len(checked.events)
        if checked.seal:
            self.found(self._chain(checked.seal).add(checked.seal, where, source))
            self.compare(checked.seal, where)
        self.found(checked.findings)

    def compare(self, seal: Seal, where: str) -> None:
        """Find out whether another batch was signed for any of its event numbers."""
        chain, span = seal.head["chain"], Span.of(seal, where)
        met = self._history.meet(chain, span)
        if met is Met.NEW:
            self._history.add(chain, span)
        elif met is Met.FORK:
            self.found([broken_link(chain, span.start, where)])

    def covers(self, seal: Seal) -> bool:
        chain = self._chains.get(seal.head["chain"])
        return chain is not None and chain.covers(seal.head["first"], seal.end)

    def found(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self._finding_count += 1
            if finding.chain in self._chains:
                self._chains[finding.chain].intact = False
            if len(self._findings) < MAX_FINDINGS:
                self._findings.append(finding)

    def report(self) -> Report:
        """What is known so far. Feeding may go on afterwards."""
        chains, findings, count = [], list(self._findings), self._finding_count
        for chain in self._chains.values():
            report, holes = chain.conclude(self._whole)
            chains.append(report)
            findings += holes[: MAX_FINDINGS - len(findings)]
            count += len(holes)
        return Report(self._events, chains, findings, count, list(self.notes))

    def _chain(self, seal: Seal) -> ChainState:
        name = seal.head["chain"]
        if name not in self._chains:
            self._chains[name] = ChainState(seal)
        return self._chains[name]


async def verify_topic(settings: AuditSettings) -> Report:
    """Check all that the fleet's audit topic holds now."""
    verifier = Verifier(KeyFile(settings.auditor_keys, "auditor"), settings.fleet)
    async for records in KafkaBus(settings).scan(topics.audit(settings.fleet)):
        for record in records:
            verifier.feed(record)
    return verifier.report()
