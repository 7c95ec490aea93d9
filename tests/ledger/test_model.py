"""The ledger's script against the plain model, over sequences of all that can happen to a write."""

from collections import Counter
from dataclasses import replace
from itertools import count

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.ledger.model import Model, Write
from tests.ledger.script import Script
from tests.servers import Standalone

# Few values, so that calls meet. A choice counts back from the latest candidate.
CHOICE = st.integers(0, 3)
ACTIONS = st.sampled_from(
    [
        ("ordinary", "a", "order"),
        ("idempotent", "a", "order"),
        ("approved", "a", "order"),
        ("ordinary", "b", ""),
        ("idempotent", "b", ""),
        ("approved", "b", ""),
    ]
)


def pick(candidates, choice):
    return list(candidates)[-1 - choice % len(candidates)]


class LedgerMachine(RuleBasedStateMachine):
    def __init__(self, url, fleet, answers):
        super().__init__()
        self.model, self.script, self.answers = Model(), Script(url, fleet), answers
        self.writes, self.owners = [], map(str, count())
        self.holders = {}  # the last verdict of each (write, owner) whose handler has not returned
        self.starters = {}
        self.lapse()

    def teardown(self):
        self.script.close()

    def agree(self, name, real, expected):
        assert real == expected
        self.answers[name, real if isinstance(real, str) else real[1]] += 1
        return real

    def claim(self, write, owner):
        if len(self.model.unsettled(write.same)) > 1 and write.id not in self.model.records:
            return  # The script may answer with either.
        verdict = self.agree("claim", self.script.claim(write, owner), self.model.claim(write, owner))
        if verdict in ("run", "rerun", "recover"):
            self.holders[write, owner] = verdict
        if verdict == "run":
            assert self.starters.setdefault(write.id, owner) == owner, "two executors may start one call"

    def having(self, *states):
        return [record.write for record in self.model.records.values() if record.state in states]

    @rule(
        action=ACTIONS,
        session=st.sampled_from(["one", "one", "two"]),
        step=st.sampled_from(["", "s1", "s2"]),
        host_key=st.sampled_from(["", "", "key"]),
        fate=st.sampled_from(["applied", "none", "claimed", "claimed", "delayed"]),
    )
    def send(self, action, session, step, host_key, fate):
        tool, arguments, resource = action
        write = Write(
            self.script.new_id(), session, tool, arguments, step, host_key, resource, self.model.epoch
        )
        self.writes.append(write)
        owner = next(self.owners)
        if fate != "delayed":
            self.claim(write, owner)
        if fate in ("applied", "none") and (write, owner) in self.holders:
            self.finish(0, fate, overdue=False, times=1)

    @precondition(lambda self: self.writes)
    @rule(choice=CHOICE)
    def deliver_again(self, choice):
        self.claim(pick(self.writes, choice), next(self.owners))

    @precondition(lambda self: self.having("running"))
    @rule()
    def take_over(self):
        self.lapse()
        for write in self.having("running"):
            self.claim(write, next(self.owners))

    @precondition(lambda self: self.holders)
    @rule(choice=CHOICE)
    def repeat_claim(self, choice):
        self.claim(*pick(self.holders, choice))

    @precondition(lambda self: self.holders)
    @rule(choice=CHOICE)
    def renew(self, choice):
        holder = pick(self.holders, choice)
        self.agree("renew", self.script.renew(*holder), self.model.renew(*holder))

    @precondition(lambda self: self.holders)
    @rule(
        choice=CHOICE,
        effect=st.sampled_from(["unknown", "applied", "none"]),
        overdue=st.booleans(),
        times=st.sampled_from([1, 2]),
    )
    def finish(self, choice, effect, overdue, times):
        holder = pick(self.holders, choice)
        if effect == "none" and self.holders[holder] != "run":
            effect = "unknown"  # Whoever took a write over cannot speak for the first attempt.
        given = (*holder, effect, overdue and effect == "unknown")
        for _ in range(times):
            self.agree("finish", self.script.finish(*given), self.model.finish(*given))
        if not given[-1]:
            del self.holders[holder]

    @precondition(lambda self: self.having("pending", "approved"))
    @rule(choice=CHOICE, approve=st.sampled_from([True, True, False]))
    def decide(self, choice, approve):
        write = pick(self.having("pending", "approved"), choice)
        self.agree("decide", self.script.decide(write, approve), self.model.decide(write.id, approve))

    @precondition(lambda self: self.having("pending", "approved"))
    @rule(choice=CHOICE, times=st.sampled_from([1, 2]))
    def resume(self, choice, times):
        request = pick(self.having("pending", "approved"), choice)
        for _ in range(times):
            self.writes.append(replace(request, id=self.script.new_id(), resumes=request.id))
            self.claim(self.writes[-1], next(self.owners))

    @precondition(lambda self: self.having("unknown"))
    @rule(choice=CHOICE, effect=st.sampled_from(["none", "applied"]))
    def settle(self, choice, effect):
        write = pick(self.having("running", "unknown"), choice)
        self.agree("settle", self.script.settle(write, effect), self.model.settle(write.id, effect))

    @precondition(lambda self: self.writes)
    @rule(choice=CHOICE)
    def cancel(self, choice):
        write = pick(self.writes, choice)
        self.agree("cancel", self.script.cancel(write), self.model.cancel(write))

    @rule()
    def lapse(self):
        self.script.lapse()
        self.model.lapse()

    @precondition(lambda self: len(self.model.records) > 2)
    @rule()
    def flush(self):
        self.script.flush()
        self.model.flush()

    @invariant()
    def records_agree(self):
        expected = [self.model.follow(write.id) for write in self.writes]
        assert self.script.look(self.writes) == [record and record.shown() for record in expected]
        assert self.script.counts() == [len(self.having("unknown")), len(self.having("pending"))]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with Standalone(tmp_path_factory.mktemp("redis"), {"appendonly": "no"}) as redis:
        yield redis.url


def test_the_script_does_what_the_model_does(url, fleet_name):
    answers = Counter()
    run_state_machine_as_test(
        seed(1)(lambda: LedgerMachine(url, fleet_name, answers)),
        settings=settings(
            max_examples=50,
            stateful_step_count=40,
            deadline=None,
            database=None,
            phases=[Phase.generate],  # Shrinking against a server takes many minutes.
            suppress_health_check=list(HealthCheck),
        ),
    )
    assert all(answers["claim", word] for word in ("run", "wait", "done", "pending"))


def test_they_agree_on_the_answers_that_chance_seldom_reaches(url, fleet_name):
    answers = Counter()
    machine = LedgerMachine(url, fleet_name, answers)
    try:
        machine.send(("idempotent", "a", "order"), "one", "s1", "key", "claimed")
        machine.send(("ordinary", "b", ""), "one", "s1", "", "claimed")
        machine.take_over()
        machine.renew(3)
        machine.finish(0, "unknown", overdue=False, times=2)
        machine.settle(0, "none")
        machine.finish(1, "applied", overdue=False, times=2)
        machine.flush()
        machine.deliver_again(0)
        machine.renew(0)
        machine.records_agree()
    finally:
        machine.teardown()
    rare = {("claim", "rerun"), ("claim", "recover"), ("claim", "unknown"), ("renew", "lost")}
    assert rare | {("finish", "unknown"), ("settle", "done"), ("renew", "held")} <= answers.keys()
