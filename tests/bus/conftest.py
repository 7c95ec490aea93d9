import pytest

from tests.bus.helpers import Fleet


@pytest.fixture
async def fleet(kafka, fleet_name):
    async with Fleet(kafka.bootstrap, fleet_name) as fleet:
        await fleet.apply()
        yield fleet
