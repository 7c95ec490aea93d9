"""The manual's way to production, on a broker with TLS, SCRAM and its authorizer on."""

from tests.bus.secured import secured  # noqa: F401
from tests.cli.shell import shell  # noqa: F401
from tests.fleet import Executor, until


async def test_a_whole_call_needs_only_the_printed_acls(secured, redis_server, shell, fleet_name, tmp_path):  # noqa: F811
    def login(user, **more):
        settings = secured.login(user) | {"fleet": fleet_name} | more
        return {f"TOOLBUS_{name.upper()}": str(value) for name, value in settings.items()}

    keys = tmp_path / "keys"
    await shell("keys", "new")
    acls = (await shell("topics", "print", "--json", "--service", "research", **login("admin"))).json["acls"]
    for user in ("executor", "auditor", "research"):
        await secured.grant(user, [acl for acl in acls if acl["principal"].endswith(f"-{user}")])
    # A broker learns of changes in order, so once it knows the topics it knows the ACLs.
    assert (await shell("topics", "apply", "--service", "research", **login("admin"))).code == 0

    issuer = {"TOOLBUS_FLEET": fleet_name, "TOOLBUS_ISSUER_KEYS": keys / "issuer.json"}
    session = await shell("sessions", "issue", "--tenant", "acme", "--service", "research", **issuer)
    agent = login("research", session=session.out)
    executing = login("executor", executor_keys=keys / "executor.json", redis=redis_server.url)
    auditor = login("auditor", auditor_keys=keys / "auditor.json")

    executor = Executor(["run", "tests.cli.shop:tools"], executing, tmp_path / "executor.log")
    try:
        await executor.ready()
        called = await shell("call", "book", "--json", **agent)
        assert (called.code, called.json["effect"]) == (0, "applied")
        for role in (agent, executing, auditor):
            examined = await shell("doctor", **role)
            assert examined.code == 0, examined.out
        denied = await shell("doctor", "--service", "billing", **login("research"))
        assert (denied.code, "toolbus topics print" in denied.out) == (1, True)

        async def audited():
            return called.json["call_id"] in (await shell("audit", "search", "--json", **auditor)).out

        await until(audited)
        assert await executor.stop() == 0
    finally:
        executor.kill()
