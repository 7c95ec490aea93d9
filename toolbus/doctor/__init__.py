"""What `toolbus doctor` checks: whatever the settings at hand allow."""

from toolbus.sessions import Session

from .checks import Check, Roles
from .kafka import check_kafka
from .keys import check_keys
from .redis import check_redis
from .trip import check_trip

__all__ = ["Check", "Roles", "examine"]


async def examine(roles: Roles, session: Session | None) -> list[Check]:
    # One after another, so that the time of each says something about a clock.
    kafka = await check_kafka(roles, session.service if session else roles.service)
    redis = await check_redis(roles.executor)
    return [*check_keys(roles), *kafka, *redis, *await check_trip(session, kafka[0])]
