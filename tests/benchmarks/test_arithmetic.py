import pytest

from benchmarks.growth.planning import Cost, Stored, ceilings, needs
from benchmarks.stats import Figure, Spread, percentile

COST = Cost(
    cpu_us={"client": 100, "server": 200, "kafka": 10, "redis": 50},
    kafka={"calls": Stored(1000, 1000), "audit": Stored(500, 4000)},
    redis={"call": Stored(800, 100_000), "run": Stored(20, 1_000_000)},
)


def test_a_percentile_is_the_nearest_rank():
    values = list(range(200, 0, -1))
    assert [percentile(values, percent) for percent in (0, 50, 99, 100)] == [1, 100, 198, 200]
    assert percentile([1, 1, 90], 99) == 90


def test_no_calls_give_no_percentile():
    with pytest.raises(ValueError, match="No call finished"):
        percentile([], 50)


def test_spread_is_the_median_and_the_extremes():
    assert str(Spread.of([6100, 0.5, 42])) == "42.0 (0.50-6,100)"


@pytest.mark.parametrize(
    ("must_be", "met"), [(">=", True), (">", False), ("<=", True), ("<", False), (None, None)]
)
def test_a_figure_right_on_its_target(must_be, met):
    assert Figure("reads", 3, "x", must_be, 3).met is met


def test_needs_count_retention_and_three_copies_on_kafka():
    assert needs(COST, 1000) == pytest.approx(
        {
            "client cores": 0.1,
            "executor cores": 0.2,
            "Kafka cores": 0.03,
            "Kafka writes, MB/s": 4.5,
            "Kafka disk, TB": 0.009,
            "Redis cores": 0.05,
            "Redis memory, GB": 100,
        }
    )


def test_what_runs_out_first_comes_first():
    first, second, *_ = ceilings(COST).items()
    assert first == ("Redis memory, GB", pytest.approx(320))
    assert second == ("Redis cores", pytest.approx(20_000))
