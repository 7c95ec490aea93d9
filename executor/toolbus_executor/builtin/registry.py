"""Declaring a built-in call."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from toolbus_schemas.bus import MAX_RECORD_BYTES
from toolbus_schemas.catalog import Builtin
from toolbus_schemas.envelope import Kind
from toolbus_schemas.ids import CALL_ID

from ..arguments import Arguments
from ..calls import Call
from ..context import Context
from ..ledger import Batcher, Ledger, LedgerDown, Seen
from ..options import ToolError
from ..projection import ANY_JSON
from ..tools import Tool

CallId = Annotated[str, Field(pattern=f"^{CALL_ID.pattern}$")]
RecordId = Annotated[str, Field(pattern=rf"^{CALL_ID.pattern}(\.[\w-]{{28}})?$")]
Note = Annotated[str, Field(max_length=300)]
Cursor = Annotated[str, Field(max_length=200)]

Handler = Callable[[Any, Call, Any], Awaitable[Any]]  # (pipeline, call, args)
DECLARED: dict[str, tuple[Handler, Callable[[Callable[[Call, Any], Awaitable[Any]]], Tool]]] = {}


def builtin(
    name: Builtin, model: type[BaseModel], kind: Kind | Literal["any"], changes: bool = False
) -> Callable[[Handler], Handler]:
    """One that `changes` something has all its arguments audited."""

    def make(bound: Callable[[Call, Any], Awaitable[Any]]) -> Tool:
        async def handler(ctx: Context, args: Any) -> Any:
            try:
                return await bound(ctx._call, args)
            except LedgerDown:
                raise ToolError("RETRYABLE", "Redis is unavailable.") from None

        return Tool(
            name=name.value,
            description="",
            handler=handler,
            arguments=Arguments.from_model(model),
            returns=ANY_JSON,
            effect="write" if changes else "read",
            max_result_chars=MAX_RECORD_BYTES - 10_000,
            audit_args=list(model.model_fields) if changes else (),
            builtin=True,
            kind=kind,
        )

    def declare(handler: Handler) -> Handler:
        DECLARED[name.value] = (handler, make)
        return handler

    return declare


async def page(
    ledger: Ledger, shard: Batcher, index: str, state: str, start: str, end: str = "+"
) -> tuple[list[Seen], str]:
    """Records of an index from `start` to `end`, bounds as in ZRANGEBYLEX, and the cursor for more."""
    cursor, *records = await ledger.ask(shard, "page", index=index, state=state, first=start, last=end)
    return [Seen.read(record) for record in records], cursor.decode()
