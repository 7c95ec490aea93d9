"""A small fleet that records what its handlers do, and what its clients send."""

import asyncio
from contextlib import AsyncExitStack

from toolbus import Approval, Client, Toolbox
from toolbus_schemas.events import CALL_BODY

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
WEEK = 7 * 24 * 3600


class Shop:
    def __init__(self):
        self.log, self.sent, self.stack, self.tools = [], [], AsyncExitStack(), Toolbox()
        self.meeting = asyncio.Barrier(2)
        self._add("look", effect="read")
        self._add("meet", effect="read", timeout=20)
        self._add("book", effect="write")
        self._add("undo", effect="write")
        self._add("shop.ping", effect="write", repeatable=True)
        self._add("refund", effect="irreversible", approval=Approval(roles=["boss"], expires=WEEK))
        self._add("secret", effect="read", roles=["admin"])

    def _add(self, name, roles=(), **options):
        async def handler(ctx, args):
            label = f"{name} {args.get('n', 0)}"
            self.log.append(f"> {label}")
            # A read is the slower, so a write that did not wait would overtake it.
            await (self.meeting.wait() if name == "meet" else asyncio.sleep(0.02 if name == "look" else 0))
            self.log.append(label)
            return label

        self.tools.add(
            name, description=f"To {name}.", schema=SCHEMA, handler=handler, roles=roles, **options
        )

    @property
    def done(self):
        return [entry for entry in self.log if not entry.startswith(">")]

    def session(self):
        return self.harness.session(session_id="conversation")

    async def new_client(self):
        h = self.harness
        client = Client("harness", bus=h.bus, clock=h.clock, fleet="harness", kafka="memory")
        await self.stack.enter_async_context(client)
        send = client._transport.send

        def watched(flight, session):
            if not flight.tool.startswith("toolbus."):
                self.sent.append((flight.run_id, CALL_BODY.decode(flight.body)["step"]))
            send(flight, session)

        client._transport.send = watched
        return client

    @property
    def desk(self):
        return self.harness.client.approvals(self.harness.session(user="b", roles=["boss"], kind="approver"))

    async def decide(self, approve=True, reason=""):
        for request in await self.desk.list():
            assert (await self.desk.decide(request.id, approve=approve, reason=reason)).ok
