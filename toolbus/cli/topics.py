"""`toolbus topics`: make the fleet's topics, or print them for whoever makes them."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Annotated

import typer

from toolbus.cli.output import Json, show
from toolbus_schemas import topics

app = typer.Typer(
    help="Make the topics, or print them with their ACLs.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
)


def _service_names(names: list[str] | None) -> list[str] | None:
    for name in names or ():
        if not topics.NAME.fullmatch(name):
            raise typer.BadParameter(f"{name!r} cannot name a service: use {topics.NAME_RULE}.")
    return names


Services = Annotated[
    list[str] | None,
    typer.Option(
        "--service",
        callback=_service_names,
        metavar="NAME",
        help="An agent service, which gets a results topic. Repeat it for each one.",
    ),
]
Fleet = Annotated[str | None, typer.Option(metavar="NAME", help="The fleet, if not TOOLBUS_FLEET.")]
Partitions = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=10_000,
        help="Partitions of the calls topic, and so the most executor processes that get work. "
        f"A new topic gets {topics.CALL_PARTITIONS}.",
    ),
]
Replication = Annotated[
    int | None,
    typer.Option(min=1, max=100, help="Copies of each new topic: 3, unless there are fewer brokers."),
]


@app.command()
def apply(
    services: Services = None,
    fleet: Fleet = None,
    partitions: Partitions = None,
    replication: Replication = None,
    as_json: Json = False,
) -> None:
    """Make the topics that are missing. It is safe to run again.

    A topic that exists keeps its configuration; --partitions can grow the calls topic.
    It needs TOOLBUS_KAFKA, with credentials that may create topics. It sets no ACLs.
    """
    import asyncio

    from toolbus_schemas.bus.admin import apply_topics
    from toolbus_schemas.settings import KafkaSettings

    applied = asyncio.run(
        apply_topics(KafkaSettings.load(fleet=fleet), services or (), partitions, replication)
    )
    if as_json:
        print(json.dumps([asdict(topic) for topic in applied], indent=2))
    else:
        _table(("TOPIC", "PARTITIONS", "CHANGE"), ((t.name, t.partitions, t.change) for t in applied))


@app.command("print")
def print_(
    services: Services = None,
    fleet: Fleet = None,
    partitions: Partitions = None,
    replication: Replication = None,
    as_json: Json = False,
) -> None:
    """Print the topics, the consumer groups and the least ACLs. It does not connect to Kafka.

    The principals' names are suggestions: use those that your cluster knows.
    """
    from toolbus_schemas.settings import FleetSettings

    name = FleetSettings.load(fleet=fleet).fleet
    copies = replication or topics.REPLICATION
    plan = topics.plan(name, services or (), partitions or topics.CALL_PARTITIONS)
    groups = {
        topics.executor_group(name): topics.calls(name),
        topics.audit_group(name, "SINK"): topics.audit(name),
    }
    acls = topics.acls(name, services or ())
    if as_json:
        document = {
            "topics": [
                {
                    "name": t.name,
                    "partitions": t.partitions,
                    "replication": copies,
                    "configs": t.configs(copies),
                }
                for t in plan
            ],
            "groups": [{"name": group, "topic": topic} for group, topic in groups.items()],
            "acls": [asdict(acl) for acl in acls],
        }
        print(json.dumps(document, indent=2))
        return
    _table(
        ("TOPIC", "PARTITIONS", "COPIES", "MIN IN SYNC", "RETENTION"),
        (
            (
                t.name,
                t.partitions,
                copies,
                t.configs(copies)["min.insync.replicas"],
                _duration(t.retention_seconds),
            )
            for t in plan
        ),
    )
    print()
    _table(("GROUP", "READS"), groups.items())
    print()
    _table(
        ("PRINCIPAL", "OPERATION", "RESOURCE", "NAME", "PATTERN"),
        ((acl.principal, acl.operation, acl.resource, acl.name, acl.pattern) for acl in acls),
    )
    if not services:
        print("\nAdd --service NAME for each agent service, to see its results topic and its ACLs.")


def _duration(seconds: int) -> str:
    hours = seconds // 3600
    return f"{hours // 24} d" if hours >= 24 else f"{hours} h"


def _table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    show([dict(zip(heads, row, strict=True)) for row in rows], False, limit=0)
