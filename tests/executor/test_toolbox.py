"""Registration, and what a handler is given and may give back."""

import asyncio
import json
import threading
import time
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from typing import Any
from uuid import uuid4

import pytest
from pydantic import (
    AliasChoices,
    BaseModel,
    Field,
    create_model,
)

from tests.executor.shop import Args, Shop
from tests.fleet import until
from toolbus import Approval, Context, Rate, SettingsError, Toolbox, ToolError
from toolbus.testing import Harness

READ, WRITE = {"effect": "read", "roles": []}, {"effect": "write", "roles": []}


async def handler(ctx, args: Args):
    return args.n


def yields(ctx, args: Args):
    yield args.n


async def streams(ctx, args: Args):
    yield args.n


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"roles": []}, "State effect="),
        ({"effect": "read"}, "State roles="),
        ({"effect": "read", "roles": "admin"}, "list of names"),
        ({"effect": "read", "roles": None}, "list of names"),
        ({"effect": "wirte", "roles": []}, "effect must be one of"),
        ({"effect": "external", "roles": []}, "must state approval="),
        ({"effect": "irreversible", "roles": []}, "must state approval="),
        (READ | {"timout": 1}, "timout is not an option"),
        (READ | {"timeout": 0}, "timeout must be"),
        (READ | {"timeout": float("nan")}, "timeout must be"),
        (READ | {"resource": "x"}, "resource= contradicts"),
        (READ | {"approval": Approval(roles=[])}, "approval= contradicts"),
        (WRITE | {"cache": 5}, "cache= contradicts"),
        (WRITE | {"approval": True}, "must be an Approval"),
        (WRITE | {"resource": "order:{id}"}, "not an argument"),
        (WRITE | {"resource": "n"}, "one lock for all"),
        (READ | {"audit_args": ["m"]}, "not an argument"),
        (READ | {"authorize": True}, "must be a function"),
        (READ | {"authorize": lambda args: True}, "must be a function"),
        (WRITE | {"reconcile": yields}, "not yield"),
        (WRITE | {"idempotent": "false"}, "True or False"),
        (WRITE | {"resource": handler}, "plain, quick"),
        (WRITE | {"resource": lambda: "x"}, r"resource must be a function of \(args\)"),
        (WRITE | {"resource": lambda a, b, c: "x"}, r"resource must be a function of \(ctx, args\)"),
        (READ | {"rate": "10/min"}, "rate must be like"),
        (READ | {"rate": [Rate(1, 60), Rate(2, 60)]}, "Two rates"),
        (READ | {"max_result_chars": 10**7}, "max_result_chars"),
        (READ | {"name": "toolbus.result"}, "taken"),
        (READ | {"name": "two words"}, "A name has"),
    ],
)
def test_a_wrong_registration_names_its_cause(options, cause):
    with pytest.raises(ValueError, match=f"Cannot register the tool.*{cause}"):
        Toolbox().tool(**options)(handler)


def test_a_handler_takes_ctx_and_a_model_and_a_name_is_used_once():
    tools = Toolbox()
    tools.tool(**READ)(handler)
    for function, cause in [
        (handler, "taken"),
        (lambda args: 1, r"\(ctx, args\)"),
        (lambda c, a: 1, "pydantic"),
        (yields, "not yield"),
        (streams, "not yield"),
    ]:
        with pytest.raises(ValueError, match=cause):
            tools.tool(name="handler" if function is handler else "other", **READ)(function)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Approval(roles=[], when=False), "when must be a function"),
        (lambda: Approval(roles=[], when=lambda args: True), "when must be a function"),
        (lambda: Approval(roles=[], summary=None), "summary"),
        (lambda: Toolbox(untrusted_approval=["boss"]), "must be an Approval"),
        (lambda: Toolbox(untrusted_approval=Approval(roles=[], when=handler)), "no when="),
        (lambda: Toolbox(on_approval="chat"), "on_approval must be a function"),
        (lambda: Toolbox().tool(**READ)(partial(handler)), "without name="),
    ],
)
def test_a_wrong_policy_is_refused_at_once(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


class Scaled:
    async def __call__(self, ctx, args: "Args", by=2) -> "int":  # noqa: UP037
        return by * args.n


async def test_a_handler_may_be_an_object_or_a_partial(harness):
    tools = Toolbox()
    tools.tool(name="object", **READ)(Scaled())
    tools.tool(name="partial", **READ)(partial(Scaled().__call__, by=3))
    run = (await harness(tools)).run()
    assert [(await run.call(name, {"n": 5})).value for name in tools.tools] == [10, 15]


@pytest.mark.parametrize(
    "naming",
    [
        {"alias": "orderId"},
        {"validation_alias": "orderId"},
        {"validation_alias": AliasChoices("orderId", "o")},
    ],
)
async def test_a_resource_names_an_argument_as_the_model_writes_it(harness, naming):
    async def cancel(ctx, args):
        return None

    cancel.__annotations__["args"] = create_model("Order", order_id=(str, Field(**naming)))
    tools = Toolbox()
    tools.tool(**WRITE, resource="order:{orderId}")(cancel)
    h = await harness(tools)
    assert (await h.run().call("cancel", {"orderId": "7"})).ok
    assert (await until(lambda: h.audit))[0]["resources"] == ["order:7"]


@pytest.mark.parametrize("name", ["tenantId", "tenant", "user_id", "userName", "role", "roles"])
def test_an_argument_named_like_an_identity_needs_authorize(name):
    async def tool(ctx, args):
        return None

    tool.__annotations__["args"] = create_model("Named", **{name: (str, ...)})
    with pytest.raises(ValueError, match=name):
        Toolbox().tool(**READ)(tool)
    Toolbox().tool(**READ, authorize=lambda ctx, args: True)(tool)


async def test_the_context_comes_from_the_session_and_the_lifespan(harness):
    closed = []

    async def lifespan():
        yield "pool"
        closed.append(True)

    tools = Toolbox(lifespan=lifespan)

    @tools.tool(**READ, timeout=20)
    def who(ctx: "Context[str]", args: "Args"):  # noqa: UP037
        ctx.claims["plan"] = "changed"
        return [
            ctx.tenant,
            ctx.user,
            [*ctx.roles],
            ctx.service,
            ctx.session_id,
            ctx.claims,
            ctx.state,
            ctx.remaining,
        ]

    async with Harness(tools) as h:
        run = h.run(tenant="t", user="u", roles=["r"], session_id="s", claims={"plan": "gold"})
        *identity, remaining = (await run.call("who")).value
        assert (await run.call("who", timeout=10)).value[-1] <= 10

    assert identity == ["t", "u", ["r"], "harness", "s", {"plan": "gold"}, "pool"]
    assert remaining <= 20
    assert closed


async def test_all_roles_and_the_sessions_tool_list_decide_what_is_offered_and_run(harness):
    h = await harness(
        Shop().add("open", "read").add("both", "read", roles=["a", "b"]).add("unlisted", "read").tools
    )
    run = h.run(roles=["a"], tools=["open", "both"])

    assert [tool.name for tool in await run.catalog()] == ["open"]
    results = [await run.call(tool) for tool in ("open", "both", "unlisted", "absent")]
    assert [result.code for result in results] == ["OK", "FORBIDDEN", "TOOL_NOT_ALLOWED", "TOOL_NOT_ALLOWED"]
    assert results[2].text == results[3].text
    assert await h.run(tools=[]).catalog() == []


@dataclass(frozen=True)
class Closed(Exception):
    order: str


@dataclass
class Gone(ToolError):
    order: str


async def test_errors_that_are_dataclasses_end_their_calls_cleanly(harness):
    shop = Shop(errors={Closed: "PRECONDITION_FAILED"})
    shop.add("frozen", "write", Closed("o")).add_plain("plain", "write", Closed("o"))
    shop.add("gone", "write", Gone("o"))
    run = (await harness(shop.tools)).run()
    results = [await run.call(name) for name in shop.tools.tools]
    assert [(r.code, r.effect) for r in results] == [
        *[("PRECONDITION_FAILED", "none")] * 2,
        ("OUTCOME_UNKNOWN", "unknown"),
    ]
    assert [(await run.result(r.call_id, wait=0)).code for r in results] == [r.code for r in results]


@pytest.mark.parametrize(("given", "seconds"), [(None, 0), (timedelta(minutes=1), 60), (2, 2)])
def test_retry_after_takes_what_a_backend_or_a_result_gives(given, seconds):
    assert ToolError("RATE_LIMITED", retry_after=given).retry_after == seconds


async def test_a_write_whose_work_has_not_run_is_not_called_applied(harness):
    async def forgets_await():
        return handler(None, Args(n=7))

    async def hides_a_generator():
        return streams(None, Args())

    shop = Shop().add("forgets", "write", forgets_await).add("hides", "write", hides_a_generator)
    shop.add("holds", "write", {"refunds": [asyncio.Future()]})
    run = (await harness(shop.tools)).run()
    assert (await run.call("forgets")).value == 7
    assert [(await run.call(name)).effect for name in ("hides", "holds")] == ["unknown", "unknown"]


@pytest.mark.parametrize("found", [iter([]), object()])
async def test_reconcile_settles_nothing_with_what_is_no_result(harness, found):
    shop = Shop().add("pay", "write", ConnectionError(), reconcile=lambda ctx, args: found)
    assert (await (await harness(shop.tools)).run().call("pay")).effect == "unknown"


@pytest.mark.parametrize(
    ("found", "effect"),
    [
        ({"error": "not found"}, "unknown"),
        (SimpleNamespace(status_code=404), "unknown"),
        ({"id": None}, "applied"),
        (True, "applied"),
    ],
)
async def test_reconcile_settles_nothing_with_what_fits_only_by_defaults(harness, found, effect):
    async def pay(ctx, args: Args) -> create_model("Receipt", id=(int | None, None)):
        raise ConnectionError

    tools = Toolbox()
    tools.tool(reconcile=lambda ctx, args: found, **WRITE)(pay)
    assert (await (await harness(tools)).run().call("pay")).effect == effect


class Ambiguous:
    def __bool__(self):
        raise ValueError


class Abort(BaseException):
    pass


async def aborts(ctx, args):
    raise Abort


@pytest.mark.parametrize("reconcile", [lambda ctx, args: Ambiguous(), aborts])
async def test_a_broken_reconcile_leaves_the_write_unknown(harness, reconcile):
    shop = Shop().add("pay", "write", ConnectionError(), reconcile=reconcile)
    result = await (await harness(shop.tools)).run().call("pay")
    assert (result.code, result.reason) == ("OUTCOME_UNKNOWN", "write_error")


async def test_an_error_that_cannot_be_read_still_ends_its_call(harness):
    class Mute(Exception):
        def __str__(self):
            raise AttributeError

    changed = ToolError("NOT_FOUND")
    changed.code = 404
    shop = Shop(errors={Mute: "NOT_FOUND"}).add("mute", "read", Mute()).add("changed", "write", changed)
    run = (await harness(shop.tools)).run()
    assert [(await run.call(name)).code for name in ("mute", "changed")] == ["NOT_FOUND", "OUTCOME_UNKNOWN"]


async def test_a_hook_may_forget_an_await_and_give_a_row_that_awaits_to_itself(harness):
    class Row(dict):
        awaited = 0

        def __await__(self):
            self.awaited += 1
            assert self.awaited < 10  # or this test would never end
            yield from ()
            return self

    async def find():
        return Row(id=1)

    async def reconcile(ctx, args):
        return find()

    shop = Shop().add("pay", "write", ConnectionError(), reconcile=reconcile)
    result = await (await harness(shop.tools)).run().call("pay")
    assert (result.effect, result.value) == ("applied", {"id": 1})


async def test_true_from_reconcile_settles_a_write_that_returns_nothing(harness):
    async def delete(ctx, args: Args) -> None:
        raise ConnectionError

    tools = Toolbox()
    tools.tool(reconcile=lambda ctx, args: True, **WRITE)(delete)
    assert (await (await harness(tools)).run().call("delete")).effect == "applied"


async def test_a_schema_with_a_huge_bound_is_listed(harness):
    async def count(ctx, args: create_model("Count", n=(int, Field(le=10**20)))): ...

    tools = Toolbox()
    tools.tool(**READ)(count)
    [listed] = await (await harness(tools)).run().catalog()
    assert listed.schema["properties"]["n"]["maximum"] == 10**20


async def test_the_lone_error_of_a_task_group_counts_unless_a_write_may_have_acted(harness):
    refusal = ExceptionGroup("", [ToolError("NOT_FOUND")])
    shop = Shop().add("look", "read", refusal).add("pay", "write", refusal)
    run = (await harness(shop.tools)).run()
    assert [(await run.call(name)).code for name in ("look", "pay")] == ["NOT_FOUND", "OUTCOME_UNKNOWN"]


async def test_what_a_hook_changes_in_the_arguments_nobody_else_sees(harness):
    seen = []

    def meddle(ctx, args):
        seen.append(args.n)
        args.n = 0
        return True

    hooks = {"authorize": meddle, "approval": Approval(roles=[], when=lambda *given: not meddle(*given))}
    shop = Shop().add("pay", "write", resource=lambda *given: str(meddle(None, *given)), **hooks)
    assert (await (await harness(shop.tools)).run().call("pay", {"n": 9})).ok
    assert (seen, shop.ran) == ([9, 9, 9], [("pay", 9)])


@pytest.mark.parametrize(
    "option",
    [
        {"idempotent": True},
        {"reconcile": handler},
        {"authorize": handler},
        {"resource": lambda args: "a"},
        {"approval": Approval(roles=[])},
    ],
)
def test_a_default_that_changes_is_refused_where_arguments_are_read_again(option):
    def register(factory, **options):
        line = create_model("Line", reference=(Any, Field(default_factory=factory)))

        async def credit(ctx, args: create_model("Credit", lines=(list[line], ...))): ...

        Toolbox().tool(**WRITE, **options)(credit)

    for factory in (uuid4, datetime.now, lambda: int(time.time())):
        register(factory)
        with pytest.raises(ValueError, match=r"default_factory.*ctx\.idempotency_key"):
            register(factory, **option)
    for factory in (list, list[str], Args, lambda: Args(n=2), lambda data: data):
        register(factory, **option)


def test_a_partial_is_described_by_its_function():
    async def look(region, ctx, args: Args):
        """Look it up."""

    tools = Toolbox()
    tools.tool(name="look", **READ)(partial(look, "eu"))
    assert tools.tools["look"].description == "Look it up."


async def test_a_result_that_does_not_fit_its_type_is_neither_sent_nor_logged(harness, caplog):
    tools = Toolbox()

    @tools.tool(**READ)
    async def look(ctx, args: Args) -> create_model("Public", name=str):
        return {"name": ["private words"]}

    result = await (await harness(tools)).run().call("look")

    assert (result.code, result.reason) == ("TOOL_FAILED", "bad_result")
    assert "name (string_type)" in caplog.text
    assert "private words" not in caplog.text + result.text


@pytest.mark.parametrize(
    ("value", "code"), [("é\n" * 5, "OK"), ("é" * 11, "RESULT_TOO_LARGE"), (["é" * 6], "OK")]
)
async def test_the_bound_is_on_the_characters_that_the_model_reads(harness, value, code):
    result = (
        await (await harness(Shop().add("look", "read", value, max_result_chars=10).tools)).run().call("look")
    )

    assert (result.code, result.value) == (code, value if code == "OK" else None)


@pytest.mark.parametrize("unit", ["😀", '"', "\\"])
async def test_the_largest_result_can_be_sent_and_asked_after(fleet, unit):
    value = unit * 200_000
    await fleet.worker(Shop().add("look", "read", value, max_result_chars=200_000).tools)
    run = (await fleet.client()).run(fleet.session())

    result = await run.call("look")

    assert result.value == (await run.result(result.call_id)).value == value


async def test_a_tool_gets_only_its_own_secrets_and_they_never_leave(harness):
    tools, secret = Toolbox(), "sk-live-0123456789"

    class Said(BaseModel):
        text: str = ""

    @tools.tool(**WRITE, secrets=["API_KEY"], audit_args=["text"], resource="r:{text}")
    async def echo(ctx, args: Said):
        if args.text:
            raise ToolError("NOT_FOUND", f"The backend said: bad key {ctx.secret('API_KEY')}")
        return {"header": f"Bearer {ctx.secret('API_KEY')}"}

    @tools.tool(**READ)
    async def nosy(ctx, args: Args):
        return len(ctx.secret("API_KEY"))

    h = await harness(tools, secrets={"API_KEY": secret})
    run = h.run()
    results = [await run.call("echo"), await run.call("echo", {"text": secret}), await run.call("nosy")]
    await run.call(secret)

    assert results[0].value == {"header": "Bearer [redacted]"}
    assert [result.code for result in results] == ["OK", "NOT_FOUND", "TOOL_FAILED"]
    assert json.loads(h.audit[1]["args"]) == {"text": "[redacted]"}
    assert secret not in f"{[result.text for result in results]} {h.audit}"


async def test_an_executor_does_not_start_without_a_declared_secret(harness):
    with pytest.raises(SettingsError, match="NO_SUCH_SECRET"):
        await harness(Shop().add("look", "read", secrets=["NO_SUCH_SECRET"]).tools)


@pytest.mark.parametrize("client", ["http", "blocking_http"])
async def test_a_tenants_hanging_request_leaves_the_host_to_others(harness, monkeypatch, client):
    monkeypatch.setattr("toolbus_executor.hosts.CONNECTIONS_PER_HOST", 4)  # one for a tenant
    writers, tools = [], Toolbox()

    async with await asyncio.start_server(lambda _, writer: writers.append(writer), "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"

        async def http(ctx, args: Args):
            return (await ctx.http.get(url)).status_code

        def blocking_http(ctx, args: Args):
            return ctx.blocking_http.get(url).status_code

        tools.tool(hosts=[url], **READ)(http if client == "http" else blocking_http)
        h = await harness(tools)
        calls = asyncio.gather(*(h.run(tenant=tenant).call(client) for tenant in "ab"))
        for writer in await until(lambda: len(writers) == 2 and writers):
            writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
        assert [result.value for result in await calls] == [204, 204]
        for writer in writers:
            writer.close()


async def test_ctx_http_reaches_only_the_declared_host(harness):
    seen = []

    class Hello(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.path + self.headers["X-Key"])
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hello) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url, tools = f"http://127.0.0.1:{server.server_port}", Toolbox()

        async def fetch(ctx, args: Args):
            assert "X-Key" not in ctx.http.headers
            ctx.http.headers["X-Key"] = "a"
            return (await ctx.http.get(f"{url}/{args.n}")).status_code

        def fetch_plain(ctx, args: Args):
            ctx.blocking_http.headers["X-Key"] = "b"
            return ctx.blocking_http.get(f"{url}/{args.n}").status_code

        tools.tool(name="declared", hosts=[url], **READ)(fetch)
        tools.tool(name="plain", hosts=[url], **READ)(fetch_plain)
        tools.tool(name="undeclared", **READ)(fetch)
        tools.tool(name="changing", **WRITE)(fetch)
        try:
            run = (await harness(tools)).run()
            results = [await run.call(name, {"n": n}) for n, name in enumerate(tools.tools)]
        finally:
            await asyncio.to_thread(server.shutdown)

    assert [result.value for result in results] == [204, 204, None, None]
    assert [(result.reason, result.effect) for result in results[2:]] == [
        ("undeclared_host", "none"),
        ("write_undeclared_host", "unknown"),
    ]
    assert seen == ["/0a", "/1b"]


async def test_a_host_that_is_refused_in_a_task_group_is_named_as_the_cause(harness):
    tools = Toolbox()

    @tools.tool(**READ)
    async def fetch(ctx, args: Args):
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.http.get("http://127.0.0.1:9/"))

    assert (await (await harness(tools)).run().call("fetch")).reason == "undeclared_host"


async def test_a_handler_that_blocks_the_loop_is_named(caplog):
    tools = Toolbox()

    @tools.tool(**READ)
    async def sluggish(ctx, args: Args):
        ends = time.monotonic() + 30
        while "sluggish" not in caplog.text and time.monotonic() < ends:
            time.sleep(0.05)

    async with Harness(tools) as h:
        await h.run().call("sluggish")

    assert await until(lambda: "sluggish" in caplog.text, 1)


async def test_the_audit_event_says_who_did_what_and_holds_no_unnamed_argument(harness):
    tools = Toolbox()

    class Refund(BaseModel):
        order: str
        card: str

    @tools.tool(**WRITE, audit_args=["order"], resource="order:{order}", version=3)
    async def refund(ctx, args: Refund):
        return "receipt-77"

    h = await harness(tools)
    run = h.run(session_id="s")
    result = await run.call("refund", {"order": "o1", "card": "4111-1111"}, step="1")
    await run.call("refund", '{"card": "4111-1111", "order": "o1"}')
    await run.call("refund", {"order": "o1", "card": "4111-2222"})

    first, same, other = h.audit
    assert (
        first.items()
        >= {
            "issuer": "harness",
            "tenant": "acme",
            "user": "u1",
            "service": "harness",
            "session": "s",
            "run": run.id,
            "step": "1",
            "call_id": result.call_id,
            "tool": "refund",
            "tool_version": "3",
            "args": '{"order":"o1"}',
            "decision": "allow",
            "code": "OK",
            "effect": "applied",
            "replayed": False,
        }.items()
    )
    assert first["resources"] == ["order:o1"]
    assert first["args_hash"] == same["args_hash"] != other["args_hash"]
    assert (same["replayed"], same["subject"]) == (True, result.call_id)
    assert "4111-" not in str(h.audit)
    assert "receipt" not in str(h.audit)


async def test_secrets_come_from_the_env_file_and_the_settings_folder_too(harness, monkeypatch, tmp_path):
    (tmp_path / "env").write_text("TOOLBUS_SECRET_K=for-all\ntoolbus_secret_k__acme_eu=for-eu\n")
    (tmp_path / "TOOLBUS_SECRET_K__ACME").write_text("for-acme\n")
    monkeypatch.setenv("TOOLBUS_ENV_FILE", str(tmp_path / "env"))
    monkeypatch.setenv("TOOLBUS_SECRETS_DIR", str(tmp_path))
    tools, seen = Toolbox(), []

    @tools.tool(**READ, secrets=["K"])
    async def look(ctx, args: Args):
        seen.append(ctx.secret("K"))

    h = await harness(tools)
    for tenant in ("other", "acme_eu", "acme"):
        await h.run(tenant=tenant).call("look")
    assert seen == ["for-all", "for-eu", "for-acme"]


def test_a_deferred_annotation_may_name_what_only_a_type_checker_knows():
    tools = Toolbox()

    def hook(ctx: Unknown, args: Unknown): ...  # noqa: F821

    @tools.tool(authorize=hook, resource=hook, **WRITE)
    async def pay(ctx: Context[Unknown], args: Args) -> int: ...  # noqa: F821

    assert tools.tools["pay"].arguments.fields == ("n",)


type Aliased = Args


def test_the_model_may_be_named_by_an_alias():
    tools = Toolbox()

    @tools.tool(**READ)
    async def look(ctx, args: Aliased): ...

    assert tools.tools["look"].arguments.fields == ("n",)
