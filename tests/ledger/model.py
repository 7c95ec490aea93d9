"""The ledger's rules for one user's writes, in plain Python: no clock, no keys, no batches.

Each method gives what the script should answer: a word, or the (id, state, effect) of the record it shows.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Write:
    id: str
    session: str
    tool: str  # ordinary, idempotent or approved
    arguments: str
    step: str
    host_key: str
    resource: str
    epoch: int
    resumes: str = ""

    @property
    def same(self):
        return self.tool, self.arguments


@dataclass
class Record:
    write: Write
    state: str
    effect: str | None = None
    to: str = ""
    round: int = 0
    owner: str = ""
    leased: bool = False
    tried: bool = False
    cancel: bool = False
    orphan: bool = False
    barred: bool = False
    askers: dict = field(default_factory=dict)  # the round and the write of each run that waits for it

    def shown(self):
        return self.write.id, self.state, self.effect

    def had_no_effect(self):
        return (self.state, self.effect) == ("done", "none")

    def may_have_happened(self):
        return self.state in ("running", "unknown") or self.effect == "applied"


@dataclass
class Run:
    count: int = 0
    rounds: dict = field(default_factory=dict)  # by step
    writes: dict = field(default_factory=dict)  # ids, by round and sameness
    steps: dict = field(default_factory=dict)  # ids, by step, sameness and key
    keys: dict = field(default_factory=dict)  # ids, by the host's key
    started: list = field(default_factory=list)

    def enter(self, step, round_):
        self.count = max(self.count, round_)
        if step:
            self.rounds[step] = round_

    def latest_effect(self, before):
        return max((r.round for r in self.started if r.round < before and not r.had_no_effect()), default=0)


class Model:
    def __init__(self):
        self.epoch, self.taken_over = 0, {}  # what each such owner was told, and can put back
        self.flush()

    def flush(self):
        self.epoch += 1
        self.records, self.locks, self.host_keys, self.requests = {}, {}, {}, {}
        self.runs = defaultdict(Run)
        self.locks_withheld = True  # until running writes have had the time to take theirs back

    def lapse(self):
        self.locks_withheld = False
        for record in self.records.values():
            record.leased = False

    def follow(self, id):
        record = self.records.get(id)
        return self.follow(record.to) if record and record.to else record

    def unsettled(self, same):
        records = self.records.values()
        return [r for r in records if r.write.same == same and r.state in ("running", "unknown")]

    def claim(self, write, owner):
        if write.id in self.records:
            if self.records[write.id].barred and write.step and not write.host_key:
                self.runs[write.session].steps.setdefault((write.step, write.same, ""), write.id)
            return self._claim_again(self.records[write.id], owner)
        run = self.runs[write.session]
        round_ = run.rounds.get(write.step or write.id, run.count + 1)
        twin, stored = (self.follow(write.resumes), True) if write.resumes else self._twin(write, run, round_)
        if write.resumes and not twin:
            return "forgotten"
        conflict = twin and stored and twin.write.same != write.same
        counted, approved = conflict or not stored, None
        if twin and not conflict and twin.state == "approved":
            approved, twin, stored = twin, next(iter(self.unsettled(write.same)), None), False
        known = twin and not conflict and (stored or twin.state == "unknown") and twin.may_have_happened()

        if write.epoch < self.epoch and not known:
            run.enter(write.step, round_)
            self._remember(replace(write, host_key="") if conflict else write, run, round_, write.host_key)
            return self._begin(write, "unknown", round_, approved, orphan=True).shown()
        running = twin and not conflict and twin.state == "running"
        if (running and not stored) or (not twin and self._blocked(write)):
            if counted:
                run.enter(write.step or write.id, round_)
            return "wait"
        if counted:
            run.enter(write.step, round_)
        if conflict:
            return self._add(write, "done", effect="none").shown()
        if twin:
            alias = self._add(write, "alias", to=twin.write.id, round=round_)
            if not write.resumes:
                self._adopt(alias, twin, run, stored)
            return "wait" if running else twin.shown()

        if approved and not counted:
            # It keeps its round, unless the run has had effects since.
            round_ = approved.round if run.latest_effect(math.inf) <= approved.round else run.count + 1
            run.enter("", round_)
        self._remember(write, run, round_, write.host_key)
        if write.tool == "approved" and not approved:
            self.requests[write.session, write.same, write.host_key] = write.id
            return self._add(write, "pending", round=round_, askers={write.session: (round_, write)}).shown()
        for session, (place, own) in approved.askers.items() if approved else ():
            if session != write.session:
                asker = self.runs[session]
                place = place if place and asker.latest_effect(math.inf) <= place else asker.count + 1
                asker.enter("", place)
                asker.writes[place, write.same] = own.id
                asker.started.append(Record(own, "running", round=place))
        self._begin(write, "running", round_, approved, owner=owner, leased=True)
        self.locks[write.resource] = write.id
        return "run"

    def renew(self, write, owner):
        record = self._restored(write, owner)
        if record.owner != owner:
            return "lost"
        if write.resource and not self._taken(write):
            self.locks[write.resource] = write.id
        record.leased = True
        return "cancel" if record.cancel else "held"

    def finish(self, write, owner, effect, overdue):
        record = self._restored(write, owner)
        mine, running = record.owner == owner, record.state == "running"
        if mine and not overdue:
            self._release(record)
        if (effect == "applied" and record.effect != "applied") or (mine and running and effect == "none"):
            record.state, record.effect = "done", effect
            return "stored"
        if running and not mine:
            return "wait"
        if running:
            record.state = "unknown"
        return record.shown()

    def decide(self, id, approve):
        record = self.records[id]
        if record.state == "pending":
            record.state, record.effect = ("approved", None) if approve else ("done", "none")
        return record.shown()

    def settle(self, id, effect):
        record = self.records[id]
        if record.state == "unknown" and not (effect == "none" and record.leased):
            record.state, record.effect = "done", effect
        return record.shown()

    def cancel(self, write):
        record = self.follow(write.id)
        if record is None:
            if write.epoch < self.epoch:
                return "forgotten"
            record = self._add(write, "done", effect="none", barred=True)
        elif record.state in ("pending", "approved"):
            record.state, record.effect = "done", "none"
        elif record.state == "running":
            record.cancel = True
        return record.shown()

    def _twin(self, write, run, round_):
        """The earlier call that answers this one, and whether this one is free of the budget."""
        keyed = self.follow(self.host_keys.get(write.host_key))
        if keyed and not keyed.had_no_effect():
            return keyed, True
        recorded = not keyed and self.follow(run.steps.get((write.step, write.same, write.host_key)))
        if recorded and recorded.may_have_happened():
            return recorded, True
        unsettled = next(iter(self.unsettled(write.same)), None)
        if unsettled and unsettled.state == "unknown":
            return unsettled, False
        if not keyed:
            if recorded:
                return recorded, True
            if repeated := self.follow(run.writes.get((round_, write.same))):
                return repeated, False
            if earlier := self._in_earlier_round(write, run, round_):
                return earlier, False
            for number in range(round_ + 1, run.count + 1):
                later = self.follow(run.writes.get((number, write.same)))
                if later and later.may_have_happened():
                    return later, False
        request = self.follow(self.requests.get((write.session, write.same, write.host_key)))
        return unsettled or (request if request and request.state in ("pending", "approved") else None), False

    def _in_earlier_round(self, write, run, before):
        """The same write in the latest round with an effect, or a running write on which that depends."""
        undecided = None
        for round_ in range(before - 1, 0, -1):
            started = [self.follow(r.write.id) for r in run.started if r.round == round_]
            effects = [record for record in started if not record.had_no_effect()]
            earlier = effects and self.follow(run.writes.get((round_, write.same)))
            if earlier and not earlier.had_no_effect():
                return undecided or earlier
            if any(record.state != "running" for record in effects):
                return None
            undecided = undecided or next(iter(effects), None)
        return None

    def _claim_again(self, record, owner):
        if record.state != "running":
            answer = self.follow(record.write.id)
            return "wait" if answer.state == "running" else answer.shown()
        if record.owner != owner and record.leased:
            return "wait"
        tried = record.tried or record.owner != owner
        if record.cancel and not tried:
            self._release(record)
            record.state, record.effect = "done", "none"
            return record.shown()
        runs = not tried or (record.write.tool == "idempotent" and not record.cancel)
        if runs and self._blocked(record.write):
            return "wait"
        record.owner, record.leased, record.tried = owner, True, tried
        self.taken_over[record.write.id, owner] = {"tried": tried, "cancel": record.cancel}
        if not runs:
            return "recover"
        self.locks[record.write.resource] = record.write.id
        return "rerun" if tried else "run"

    def _adopt(self, alias, twin, run, stored):
        write = alias.write
        keyed = write.host_key and stored and self.follow(run.keys.get(write.host_key)) is not twin
        if keyed and twin.state != "running":
            latest = run.latest_effect(math.inf)
            effects = (self.follow(record.write.id) for record in run.started if record.round == latest)
            keyed = all(e.write.id[:11] <= twin.write.id[:11] for e in effects if not e.had_no_effect())
        if keyed:
            run.enter(write.step, alias.round)
        self._remember(write, run, alias.round, write.host_key, joined=True)
        foreign = not stored and twin.state == "unknown" and twin.write.session != write.session
        if twin.state == "pending":
            twin.askers.setdefault(write.session, (alias.round <= run.count and alias.round, write))
        elif foreign or (keyed and twin.may_have_happened()):
            run.started.append(alias)

    def _add(self, write, state, **more):
        self.records[write.id] = Record(write, state, **more)
        return self.records[write.id]

    def _begin(self, write, state, round_, approved, **more):
        record = self._add(write, state, round=round_, **more)
        self.runs[write.session].started.append(record)
        if approved:
            approved.state, approved.to = "alias", write.id
        return record

    def _remember(self, write, run, round_, key, joined=False):
        put = dict.setdefault if joined else dict.__setitem__
        if write.step:
            put(run.steps, (write.step, write.same, key), write.id)
        if round_ <= run.count:
            first = joined and self.follow(run.writes.get((round_, write.same)))
            if not first or first.had_no_effect():
                run.writes[round_, write.same] = write.id
        if write.host_key:
            self.host_keys[write.host_key] = run.keys[write.host_key] = write.id

    def _restored(self, write, owner):
        if write.id not in self.records:
            self._add(
                write, "running", owner=owner, leased=True, **self.taken_over.get((write.id, owner), {})
            )
            if write.host_key:
                self.host_keys.setdefault(write.host_key, write.id)
            if write.step:
                self.runs[write.session].steps.setdefault((write.step, write.same, write.host_key), write.id)
        record = self.records[write.id]
        if record.orphan:
            record.orphan, record.owner = False, owner
        return record

    def _release(self, record):
        record.owner, record.leased = "", False
        if self.locks.get(record.write.resource) == record.write.id:
            del self.locks[record.write.resource]

    def _taken(self, write):
        holder = self.locks.get(write.resource, write.id)
        return holder != write.id and self.records[holder].leased

    def _blocked(self, write):
        return bool(write.resource) and (self.locks_withheld or self._taken(write))
