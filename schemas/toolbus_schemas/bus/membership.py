"""One member's requests to its consumer group's coordinator, in Kafka's classic group protocol."""

from collections.abc import Collection, Mapping
from io import BytesIO
from typing import Any

from aiokafka.coordinator.protocol import ConsumerProtocol
from aiokafka.protocol.commit import OffsetCommitRequest, OffsetFetchRequest
from aiokafka.protocol.coordination import FindCoordinatorRequest
from aiokafka.protocol.group import HeartbeatRequest, JoinGroupRequest, LeaveGroupRequest, SyncGroupRequest
from aiokafka.protocol.types import Array, Int32

from toolbus_schemas.bus import BusError, codes
from toolbus_schemas.bus.cluster import Address, Cluster, Lane, Unavailable, refusal
from toolbus_schemas.bus.progress import Checkpoint

# Names the assignment rule, and the format in which members say what they own.
_PROTOCOL = "toolbus-sticky-1"
_OWNED = Array(Int32)


class Rebalancing(Unavailable):
    """The member has to join again."""


class MetadataTooLarge(Unavailable):
    """The broker takes less metadata in a commit than Kafka does by default."""


def assign(partitions: int, owned: Mapping[str, Collection[int]]) -> dict[str, list[int]]:
    """Even shares that move as few partitions as can be, since a move delivers running calls again."""
    members = sorted(owned, key=lambda member: (-len(owned[member]), member))
    each, extra = divmod(partitions, len(members))
    sizes = {member: each + (rank < extra) for rank, member in enumerate(members)}
    free = set(range(partitions))
    shares = {}
    for member in members:
        shares[member] = sorted(free.intersection(owned[member]))[: sizes[member]]
        free.difference_update(shares[member])
    for member in members:
        while len(shares[member]) < sizes[member]:
            shares[member].append(free.pop())
    return shares


class Membership:
    def __init__(self, cluster: Cluster, topic: str, group: str, session_seconds: float) -> None:
        self._cluster = cluster
        self._topic = topic
        self._group = group
        self._session_ms = int(session_seconds * 1000)
        # A join is answered only when every other member has joined or timed out.
        self._lane = Lane("group", session_seconds + 5)
        self._coordinator: Address | None = None
        self._member = ""
        self._generation = -1
        # How many partitions this member shared out, if it leads the group.
        self.shared_out: int | None = None

    async def join(self, owned: Collection[int]) -> list[int]:
        """Take part in a rebalance, and return this member's partitions."""
        about = ConsumerProtocol.METADATA(0, [self._topic], _OWNED.encode(sorted(owned)))
        terms = ConsumerProtocol.PROTOCOL_TYPE, [(_PROTOCOL, about.encode())]
        while True:
            session = self._session_ms
            joined = await self._send(
                JoinGroupRequest(self._group, session, session, self._member, None, *terms)
            )
            if joined.error_code != codes.MEMBER_ID_REQUIRED:
                break
            self._member = joined.member_id
        self._check(joined.error_code)
        self._member, self.shared_out = joined.member_id, None
        shares = await self._share_out(joined.members) if joined.leader_id == self._member else []
        synced = await self._send(
            SyncGroupRequest(self._group, joined.generation_id, self._member, None, shares)
        )
        self._check(synced.error_code)
        # Not sooner, or a commit for the old partitions could pass as one of the new generation.
        self._generation = joined.generation_id
        if not synced.member_assignment:
            return []
        return [
            part.partition
            for part in ConsumerProtocol.ASSIGNMENT.decode(synced.member_assignment).partitions()
        ]

    async def heartbeat(self) -> None:
        response = await self._send(HeartbeatRequest(self._group, self._generation, self._member))
        self._check(response.error_code)

    async def committed(self, partitions: Collection[int]) -> dict[int, Checkpoint]:
        if not partitions:
            return {}
        response = await self._send(OffsetFetchRequest(self._group, [(self._topic, list(partitions))]))
        # A coordinator that has moved or is loading says so here, and lists nothing. That is not "no commit".
        self._check(response.error_code)
        checkpoints = {}
        for number, offset, metadata, code in response.topics[0][1]:
            self._check(code)
            checkpoints[number] = Checkpoint(offset, metadata or "") if offset >= 0 else Checkpoint()
        return checkpoints

    async def commit(self, checkpoints: Mapping[int, Checkpoint]) -> None:
        if self._generation < 0:
            raise Rebalancing(f"This member is no longer in the group {self._group}.")
        offsets = [(self._topic, [(number, *checkpoint) for number, checkpoint in checkpoints.items()])]
        response = await self._send(
            OffsetCommitRequest(self._group, self._generation, self._member, -1, offsets)
        )
        for _, code in response.topics[0][1]:
            self._check(code)

    async def leave(self) -> None:
        if self._member:
            await self._send(LeaveGroupRequest(self._group, self._member))

    def hang_up(self) -> None:
        """Drop the connection, on which an abandoned join would hold up the next request."""
        if self._coordinator:
            self._cluster.disconnect(self._coordinator, self._lane)

    async def _share_out(self, members: list[tuple[Any, ...]]) -> list[tuple[str, bytes]]:
        owned = {
            member: _OWNED.decode(BytesIO(ConsumerProtocol.METADATA.decode(about).user_data))
            for member, *_, about in members
        }
        self.shared_out = len(await self._cluster.leaders(self._topic))
        shares = []
        for member, partitions in assign(self.shared_out, owned).items():
            share = ConsumerProtocol.ASSIGNMENT(0, [(self._topic, partitions)], b"")
            shares.append((member, share.encode()))
        return shares

    async def _send(self, request: Any) -> Any:
        if self._coordinator is None:
            found = await self._cluster.ask(FindCoordinatorRequest(self._group, 0))
            self._check(found.error_code)
            self._coordinator = found.host, found.port
        try:
            return await self._cluster.send(self._coordinator, request, self._lane)
        except Unavailable:
            self._coordinator = None
            raise

    def _check(self, code: int) -> None:
        group = self._group
        match code:
            case codes.NONE:
                return
            case codes.REBALANCE_IN_PROGRESS | codes.ILLEGAL_GENERATION | codes.UNKNOWN_MEMBER:
                if code == codes.UNKNOWN_MEMBER:
                    self._member, self._generation = "", -1
                raise Rebalancing(f"The group {group} is rebalancing.")
            case codes.METADATA_TOO_LARGE:
                raise MetadataTooLarge("Set the brokers' offset.metadata.max.bytes to 4096 or more.")
            case codes.GROUP_FORBIDDEN:
                raise BusError(
                    f"Kafka denies access to the group {group}. `toolbus topics print` lists the ACLs."
                )
            case codes.TOPIC_FORBIDDEN:
                raise BusError(refusal(self._topic, code))
            case codes.INVALID_SESSION_TIMEOUT:
                raise BusError(
                    "Kafka refuses TOOLBUS_KAFKA_SESSION_SECONDS. Keep it between the brokers' "
                    "group.min.session.timeout.ms (6 seconds by default) and group.max.session.timeout.ms."
                )
            case codes.INCONSISTENT_GROUP_PROTOCOL:
                raise BusError(f"Another program is consuming as the group {group}. Give it its own group.")
        self._coordinator = None
        raise Unavailable(f"The coordinator of the group {group} is not ready: {codes.name(code)}.")
