import pytest

from tests.bus.helpers import Fleet


@pytest.fixture
async def fleet(kafka, fleet_name):
    async with Fleet(fleet_name, kafka=kafka.bootstrap) as fleet:
        await fleet.apply()
        yield fleet
