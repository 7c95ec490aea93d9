"""A short chaos run. `make chaos` is the long one."""

import pytest

from tests.chaos.checker import check
from tests.chaos.director import Options, plan, run_stage
from tests.chaos.faults import FAULTS
from tests.chaos.report import report
from tests.chaos.stack import REDIS
from tests.servers import Kafka

LEASE_SECONDS = 4
EPISODES = [
    ["executor-killed"],
    ["executor-frozen", "records-duplicated", "redis-replies-dropped"],
    ["rolling-restart"],
    ["kafka-frozen", "redis-killed", "agent-killed"],
    ["redis-emptied", "records-poisoned", "offsets-rewound"],
]

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    """Its own, since it is frozen."""
    with Kafka(tmp_path_factory.mktemp("kafka"), properties={"group.min.session.timeout.ms": 1000}) as kafka:
        yield kafka
        kafka.kill()


def test_the_promises_hold_through_faults(broker, tmp_path):
    options = Options(rate=120, lease=LEASE_SECONDS)
    text, passed = report([run_stage(tmp_path / "run", broker, "standalone", EPISODES, 2000, options)])
    print(text)
    assert passed, text


def test_the_checker_fails_a_broken_ledger(broker, tmp_path):
    options = Options(rate=400, lease=LEASE_SECONDS, toolbox="tests.chaos.broken:tools")
    history = run_stage(tmp_path / "run", broker, "standalone", [], 1500, options)
    found = check(history)
    assert found["double writes"] and found["overlaps"] and found["limits exceeded"]
    assert not report([history])[1]


def test_the_full_plan_has_each_fault_alone_and_mixtures_that_fit_their_redis():
    stages = plan(1, list(REDIS), 3, 50)
    episodes = [(mode, names) for mode in stages for names in stages[mode]]
    assert sum(len(names) for _, names in episodes) >= 50
    assert {names[0] for _, names in episodes if len(names) == 1} == FAULTS.keys()
    for mode, names in episodes:
        assert all(mode in FAULTS[name].modes for name in names)
        assert len({FAULTS[name].target for name in names}) == len(names)
    assert stages == plan(1, list(REDIS), 3, 50) != plan(2, list(REDIS), 3, 50)
