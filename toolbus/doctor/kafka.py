"""Whether Kafka answers, and whether the topics that this role uses are fit."""

from contextlib import suppress

from toolbus_schemas import topics
from toolbus_schemas.bus import MAX_RECORD_BYTES, BusError
from toolbus_schemas.bus.admin import TopicState, describe_group, describe_topics
from toolbus_schemas.bus.permissions import permissions
from toolbus_schemas.settings import KafkaSettings

from .checks import Check, Roles


async def check_kafka(roles: Roles, service: str | None) -> list[Check]:
    """The first check is of Kafka itself."""
    settings = roles.client
    if settings is None:
        return [Check("skipped", "kafka", "TOOLBUS_KAFKA is not set.")]
    fleet = settings.fleet
    # Kafka's ACLs let each role see only its own topics.
    names = [topics.calls(fleet)] if roles.executor or service or not roles.auditor else []
    if roles.executor or roles.auditor:
        names += [topics.audit(fleet), topics.dead(fleet)]
    if service and not settings.create_topics:
        names.append(topics.results(fleet, service))
    try:
        states = await describe_topics(settings, names)
    except BusError as error:
        return [Check("failed", "kafka", str(error))]
    security = ", ".join(filter(None, ("TLS" if settings.uses_tls else "no TLS", settings.kafka_sasl)))
    checks = [Check("ok", "kafka", f"{settings.kafka} answers ({security})."), *map(topic_check, states)]
    checks.append(await _acl_check(settings, _needs(roles, fleet, service)))
    if not service:
        checks.append(Check("skipped", "results topic", "Give --service, or set TOOLBUS_SERVICE."))
    if roles.executor and not states[0].problem:
        checks.append(await _group_check(settings))
    return checks


def topic_check(topic: TopicState) -> Check:
    in_sync = int(topic.configs.get("min.insync.replicas", 0))
    if topic.problem:
        fault = topic.problem
    elif topic.leaderless:
        fault = f"{topic.leaderless} partitions have no leader. Bring their brokers back."
    elif "compact" in topic.configs.get("cleanup.policy", ""):
        fault = "Compaction drops records that share a key. Set cleanup.policy=delete."
    elif int(topic.configs.get("max.message.bytes", 2**30)) <= MAX_RECORD_BYTES:
        fault = "It refuses the largest records. Set max.message.bytes to 1048588 or more."
    else:
        fault = ""
    if fault:
        return Check("failed", topic.name, fault)
    if topic.under_replicated:
        weakness = f"{topic.under_replicated} partitions lack a copy. Bring their brokers back."
        return Check("warning", topic.name, weakness)
    if topic.replication >= 3 and in_sync == 1:
        weakness = "An acknowledged record may be on one broker only. Set min.insync.replicas=2."
        return Check("warning", topic.name, weakness)
    unseen = "" if topic.configs else " Its configuration is skipped: that needs DescribeConfigs."
    return Check("ok", topic.name, f"Partitions: {topic.partitions}. Copies: {topic.replication}.{unseen}")


def _needs(roles: Roles, fleet: str, service: str | None) -> dict[str, str]:
    """The operation that this role needs on each topic."""
    calls, logs = topics.calls(fleet), [topics.audit(fleet), topics.dead(fleet)]
    results = topics.results(fleet, service or "")  # with no service, the prefix stands for them all
    if roles.executor:
        return {calls: "Read"} | dict.fromkeys([results, *logs], "Write")
    if roles.auditor:
        return dict.fromkeys(logs, "Read")
    return {calls: "Write"} | ({results: "Read"} if service else {})


async def _acl_check(settings: KafkaSettings, needs: dict[str, str]) -> Check:
    allowed = {}
    with suppress(BusError):
        allowed = await permissions(settings, needs)
    named = {topic: f"{need} on {topic}{'*' * topic.endswith('.')}" for topic, need in needs.items()}
    if denied := sorted(named[topic] for topic in allowed if needs[topic] not in allowed[topic]):
        remedy = "`toolbus topics print` lists the ACLs."
        return Check("failed", "kafka ACLs", f"This user lacks {', '.join(denied)}. {remedy}")
    if untold := [named[topic] for topic in needs if topic not in allowed]:
        return Check(
            "skipped", "kafka ACLs", f"Kafka does not say whether this user has {', '.join(untold)}."
        )
    return Check("ok", "kafka ACLs", f"This user has {', '.join(named.values())}.")


async def _group_check(settings: KafkaSettings) -> Check:
    group = topics.executor_group(settings.fleet)
    try:
        state = await describe_group(settings, topics.calls(settings.fleet), group)
    except BusError as error:
        return Check("failed", group, str(error))
    return Check("ok", group, f"Calls not committed as finished: {state.lag}.")
