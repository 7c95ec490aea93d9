"""The toolbox: the tools that one fleet serves, and the policy that holds for all of them."""

import inspect
import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAliasType, Unpack, get_type_hints

from pydantic import BaseModel, PydanticUserError

from toolbus_schemas.approvals import ApprovalRequest
from toolbus_schemas.catalog import BUILTIN_PREFIX
from toolbus_schemas.settings import SettingsError

from .arguments import Arguments
from .options import Approval, Rate, check_function, error_code, rates, signature
from .projection import ANY_JSON, Projection
from .tools import Tool, ToolOptions, checked

if TYPE_CHECKING:
    from .mounts import Mount, MountedOptions

Lifespan = Callable[[], AbstractAsyncContextManager[Any] | AsyncIterator[Any]]


class Toolbox:
    """Tools are registered with `tool`, `add` or `mount`.

    lifespan: an async context manager, entered once for each executor; what it yields is `ctx.state`.
    errors: exception types that handlers may raise, and the code that each stands for.
    rate: limits on all tools together.
    untrusted_approval: who approves a write of an untrusted session, if its tool has no approval of its own.
    on_approval: called with each new approval request, say to notify a chat.
    """

    def __init__(
        self,
        *,
        lifespan: Lifespan | None = None,
        errors: Mapping[type[Exception], str] | None = None,
        rate: Rate | Sequence[Rate] = (),
        untrusted_approval: Approval | None = None,
        on_approval: Callable[[ApprovalRequest], Any] | None = None,
    ) -> None:
        self.tools: dict[str, Tool] = {}
        self.mounts: dict[str, Mount] = {}
        self.errors = {kind: error_code(code) for kind, code in (errors or {}).items()}
        self.rate = rates(rate)
        self.untrusted_approval = untrusted_approval or Approval(roles=[])
        if not isinstance(self.untrusted_approval, Approval) or self.untrusted_approval.when:
            raise ValueError("untrusted_approval must be an Approval with no when=: it always applies.")
        if on_approval is not None:
            check_function("on_approval", on_approval, "request")
        self.on_approval = on_approval
        self._lifespan = lifespan

    def tool[Handler: Callable[..., Any]](
        self, *, name: str | None = None, description: str | None = None, **options: Unpack[ToolOptions]
    ) -> Callable[[Handler], Handler]:
        """Register `handler(ctx, args)`. `args` is a pydantic model, and the model reads the docstring."""

        def register(handler: Handler) -> Handler:
            tool_name = name or getattr(handler, "__name__", "")
            if not tool_name:
                raise ValueError(f"Cannot register a {type(handler).__name__} without name=.")
            text = (
                description or inspect.getdoc(handler.func if isinstance(handler, partial) else handler) or ""
            )
            self._register(
                tool_name, text, handler, lambda: Arguments.from_model(_model_of(handler)), options
            )
            return handler

        return register

    def add(
        self,
        name: str,
        *,
        description: str,
        schema: Mapping[str, Any],
        handler: Callable[[Any, dict[str, Any]], Any],
        **options: Unpack[ToolOptions],
    ) -> None:
        """Register a tool from a JSON Schema. The handler's `args` is a dict."""
        self._register(name, description, handler, lambda: Arguments.from_schema(dict(schema)), options)

    def mount(
        self,
        name: str,
        *,
        tools: Mapping[str, MountedOptions],
        command: Sequence[str] | None = None,
        env: Mapping[str, str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        refusals: Mapping[str, str] | None = None,
        lock: Path | str = "mcp.lock.json",
    ) -> None:
        """Put an MCP server's tools behind the fleet: one started by `command`, or one at `url`.

        tools: the only ones to expose, each with its options, and a `name` or `description` to use instead.
        refusals: patterns that start an error after which nothing has happened, and the code for each.
        lock: where `toolbus mcp accept` pins their definitions. A tool that differs from its pin is disabled.
        """
        from .mounts import Mount, Server, require_sdk

        require_sdk()
        try:
            if name in self.mounts:
                raise ValueError("That name is taken.")
            server = Server(command, env or {}, url, headers or {})
            self.mounts[name] = Mount(self, name, server, tools, refusals or {}, Path(lock).absolute())
        except (ValueError, re.error) as error:
            raise SettingsError(f"Cannot mount {name!r}. {error}") from None

    def check_returns(self) -> None:
        """Once its modules are imported whole. Else a write would run, and only then its result fail."""
        for tool in self.tools.values():
            try:
                tool.returns.build()
            except (NameError, PydanticUserError) as error:
                cause = str(error).splitlines()[0]
                raise SettingsError(f"The return type of {tool.name} cannot be built: {cause}") from None

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Any]:
        """Connect to the mounted servers, enter the lifespan, and give its state."""
        self.check_returns()
        async with AsyncExitStack() as stack:
            for mount in self.mounts.values():
                await stack.enter_async_context(mount.opened())
            lifespan: Any = self._lifespan
            if inspect.isasyncgenfunction(lifespan):
                lifespan = asynccontextmanager(lifespan)
            yield await stack.enter_async_context(lifespan()) if lifespan else None

    def _register(
        self,
        name: str,
        description: str,
        handler: Callable[..., Any],
        make_arguments: Callable[[], Arguments],
        options: ToolOptions,
    ) -> None:
        try:
            if name in self.tools or name.startswith(BUILTIN_PREFIX):
                raise ValueError("That name is taken.")
            check_function("A handler", handler, "ctx", "args")
            arguments = make_arguments()
            returns = _hint(handler, "return")
            self.tools[name] = Tool(
                name=name,
                description=description,
                handler=handler,
                arguments=arguments,
                returns=ANY_JSON if returns is Any else Projection(returns),
                fleet_rate=self.rate,
                **checked(name, arguments, options),
            )
        except (ValueError, PydanticUserError) as error:
            raise ValueError(f"Cannot register the tool {name!r}. {error}") from None


def _hint(handler: Callable[..., Any], name: str) -> Any:
    """One resolved annotation. The others, such as ctx's, may name what exists only for type checkers."""
    declared = signature(handler)
    written = declared.return_annotation if name == "return" else declared.parameters[name].annotation
    if written is inspect.Signature.empty:
        return Any
    holder = type("Hint", (), {"__annotations__": {name: written}})
    try:
        return get_type_hints(holder, _globals_of(handler), {}, include_extras=True)[name]
    except NameError as error:
        raise ValueError(f"Its annotations must be defined above it, at module level: {error}.") from None


def _globals_of(handler: Callable[..., Any]) -> dict[str, Any]:
    handler = inspect.unwrap(handler)
    if isinstance(handler, partial):
        return _globals_of(handler.func)
    function = handler if inspect.isroutine(handler) else inspect.unwrap(type(handler).__call__)
    return getattr(function, "__globals__", {})


def _model_of(handler: Callable[..., Any]) -> type[BaseModel]:
    model = _hint(handler, list(signature(handler).parameters)[1])
    while isinstance(model, TypeAliasType):
        model = model.__value__
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        raise ValueError("Annotate its second parameter with a pydantic model.")
    return model
