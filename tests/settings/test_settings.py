import os
import traceback
from pathlib import Path

import pytest
from pydantic import Field

from toolbus_consumers.settings import SinkSettings
from toolbus_executor.ledger.store import open_store
from toolbus_schemas.settings import (
    AuditSettings,
    ClientSettings,
    ExecutorSettings,
    FleetSettings,
    IssuerSettings,
    KafkaSettings,
    SettingsError,
)
from toolbus_schemas.settings.roles import ROLES

EXECUTOR = {"kafka": "kafka:9092", "executor_keys": "keys.json", "redis": "redis://redis:6379"}
SECRET = "hunter2"


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in os.environ:
        if name.upper().startswith("TOOLBUS_"):
            monkeypatch.delenv(name)

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_variables


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def refusal(role, **overrides):
    with pytest.raises(SettingsError) as caught:
        role.load(**overrides)
    error = caught.value
    assert SECRET not in "".join(traceback.format_exception(error, limit=0))
    return str(error)


def test_only_a_credential_from_the_secrets_folder_is_read_again(environment):
    write("secrets/redis", "redis://old:p%40ss@redis")
    environment(TOOLBUS_SECRETS_DIR="secrets")
    mounted, given = ExecutorSettings.load(**EXECUTOR | {"redis": None}), ExecutorSettings.load(**EXECUTOR)
    write("secrets/redis", "redis://new:word@redis\n")
    assert (mounted.redis_login(), given.redis_login()) == (["new", "word"], ["", ""])
    write("secrets/redis", "redis://other:word@elsewhere")
    assert mounted.redis_login() == ["new", "word"]
    Path("secrets/redis").unlink()
    assert mounted.redis_login() == ["old", "p@ss"]


def test_each_source_outranks_the_next(environment):
    write(".toolbus/env", "TOOLBUS_FLEET=dev-file")
    assert FleetSettings.load().fleet == "dev-file"
    write("other.env", "TOOLBUS_FLEET=named-file\nTOOLBUS_SECRETS_DIR=secrets")
    write("secrets/unrelated", b"\xff")
    environment(TOOLBUS_ENV_FILE="other.env")
    assert FleetSettings.load().fleet == "named-file"
    write("secrets/TOOLBUS_FLEET", "mounted\n")
    environment(TOOLBUS_FLEET="")
    assert FleetSettings.load().fleet == "mounted"
    environment(TOOLBUS_FLEET="variable")
    assert FleetSettings.load(fleet=None).fleet == "variable"
    assert FleetSettings.load(fleet="argument").fleet == "argument"


@pytest.mark.parametrize(
    "text",
    [
        "TOOLBUS_KAFKA=a:1,b:2\nTOOLBUS_SERVICE=research\n",
        "\ufeffTOOLBUS_KAFKA=a:1,b:2\r\n\r\nTOOLBUS_SERVICE=research\r\n",
        "toolbus_kafka = a:1, b:2 \nToolbus_Service=research",
        "# brokers\nexport TOOLBUS_KAFKA=\"a:1,b:2\"\n\n  TOOLBUS_SERVICE='research' # ours\nOTHER=1\n",
        "TOOLBUS_KAFKA=old:1\nTOOLBUS_KAFKA=a:1,b:2,\nTOOLBUS_SERVICE=research\nTOOLBUS_FLEET=\n",
    ],
)
def test_an_env_file_as_people_save_it(text):
    write(".toolbus/env", text)
    settings = ClientSettings.load()
    assert (settings.bootstrap_servers, settings.service, settings.fleet) == (
        ["a:1", "b:2"],
        "research",
        "toolbus",
    )


def test_a_password_in_an_env_file_is_taken_as_written():
    write(".toolbus/env", "TOOLBUS_REDIS_PASSWORD=a${HOME}b#c=d")
    assert ExecutorSettings.load(**EXECUTOR).redis_password.get_secret_value() == "a${HOME}b#c=d"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"TOOLBUS_FLEET=a\n\nTOOLBUS_REDIS_PASSWORD: {SECRET}\n", "Line 3 of named.env"),
        (f'TOOLBUS_REDIS_PASSWORD="{SECRET}\n', "Line 1 of named.env"),
        (f"{SECRET}\n", "Line 1 of named.env"),
        ("TOOLBUS_FLEET=a".encode("utf-16"), "Save it as UTF-8"),
        (None, "TOOLBUS_ENV_FILE: cannot read named.env"),
    ],
)
def test_an_env_file_that_cannot_be_read(environment, content, cause):
    environment(TOOLBUS_ENV_FILE="named.env")
    if content:
        write("named.env", content)
    assert cause in refusal(FleetSettings)


def test_secrets_as_kubernetes_mounts_them(environment):
    environment(TOOLBUS_SECRETS_DIR="mounted")
    assert "TOOLBUS_SECRETS_DIR: cannot list mounted" in refusal(FleetSettings)
    files = {
        "redis-password": f"\ufeff{SECRET}\r\n",
        "toolbus_redis": "redis://r",
        "TOOLBUS_EXECUTOR_KEYS": "{}",
    }
    for name, content in files.items():
        write(f"mounted/..data/{name}", content)
        Path("mounted", name).symlink_to(f"..data/{name}")

    settings = ExecutorSettings.load(kafka="kafka:9092")
    assert settings.redis_password.get_secret_value() == SECRET
    assert settings.executor_keys == Path("mounted/TOOLBUS_EXECUTOR_KEYS")
    assert SECRET not in repr(settings)
    assert FleetSettings.load().fleet == "toolbus"
    write("mounted/TOOLBUS_REDIS_PASWORD", SECRET)
    assert "Did you mean TOOLBUS_REDIS_PASSWORD?" in refusal(FleetSettings)


def test_a_role_needs_only_its_own_settings(environment):
    environment(TOOLBUS_ISSUER_KEYS="issuer.json", TOOLBUS_MAX_CALLS="not the issuer's business")
    assert IssuerSettings.load().issuer_keys == Path("issuer.json")
    missing = [line.split()[0] for line in refusal(AuditSettings).splitlines()]
    assert missing == ["TOOLBUS_KAFKA", "TOOLBUS_AUDITOR_KEYS"]


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("TOOLBUS_KAFAK", "Did you mean TOOLBUS_KAFKA?"),
        ("toolbus_redis_url", "Did you mean TOOLBUS_REDIS?"),
        ("TOOLBUS_KAFKA_BOOTSTRAP_SERVERS", "Did you mean TOOLBUS_KAFKA?"),
        ("TOOLBUS_REDIS_PASS", "Did you mean TOOLBUS_REDIS_PASSWORD?"),
        ("TOOLBUS_KAFKA_USER", "Did you mean TOOLBUS_KAFKA_USERNAME?"),
        ("TOOLBUS_PORT", "Did you mean TOOLBUS_HTTP_PORT?"),
        ("TOOLBUS_ZZZ", "Remove it."),
    ],
)
def test_a_misspelt_name(environment, name, advice):
    environment(**{name: SECRET})
    assert refusal(FleetSettings) == f"{name.upper()} (in the environment) is not a setting. {advice}"


def test_a_misspelt_argument():
    assert "Did you mean service?" in refusal(ClientSettings, kafka="kafka:9092", servise="research")


def test_variables_that_belong_to_others_are_left_alone(environment):
    link = "tcp://10.0.0.1:80"
    environment(TOOLBUS_SERVICE_HOST="10.0.0.1", TOOLBUS_SERVICE_PORT="80", TOOLBUS_SERVICE_PORT_HTTP="80")
    environment(TOOLBUS_PORT=link, TOOLBUS_HTTP_PORT=link, TOOLBUS_KAFKA_PORT_9092_TCP_ADDR="10.0.0.2")
    environment(
        TOOLBUS_SECRET_STRIPE=SECRET, TOOLBUS_SESSION=SECRET, TOOLBUS_SINK_URL="x", TOOLBUS_MCP_HOST="x"
    )
    assert ExecutorSettings.load(**EXECUTOR).http_port is None


def test_a_class_checks_the_names_under_its_own_extra_prefix(environment):
    class SinkSettings(FleetSettings):
        sink_url: str = Field(description="Where events go.")

    environment(TOOLBUS_SINK_URL="https://siem", TOOLBUS_MCP_ANYTHING="x")
    assert SinkSettings.load().sink_url == "https://siem"
    environment(TOOLBUS_SINK_ULR="x")
    assert "Did you mean TOOLBUS_SINK_URL?" in refusal(SinkSettings)


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ({"fleet": "a.b"}, "FLEET"),
        ({"kafka": f"SASL_SSL://user:{SECRET}@kafka:9092"}, "KAFKA"),
        ({"kafka": "kafka:99999"}, "KAFKA"),
        ({"kafka_sasl": SECRET}, "KAFKA_SASL"),
        ({"kafka_ca_file": "absent.pem"}, "KAFKA_CA_FILE"),
        ({"executor_keys": f'{{"d": "{SECRET}"}}'}, "EXECUTOR_KEYS"),
        ({"lease_seconds": "nan"}, "LEASE_SECONDS"),
        ({"redis": f"http://:{SECRET}@redis"}, "REDIS"),
        ({"redis": f"redis://:{SECRET}/x@redis"}, "REDIS"),
        *(({"redis": f"redis://app:12{mark}{SECRET}@redis"}, "REDIS") for mark in "#?["),
        ({"redis": "redis://a:1,b:2"}, "REDIS"),
        ({"redis": "redis+sentinel://a:1,b:2"}, "REDIS"),
        ({"redis": f"redis://:{SECRET}@redis", "redis_password": SECRET}, "REDIS_PASSWORD REDIS"),
        ({"redis_ca_file": __file__}, "REDIS_CA_FILE REDIS"),
        ({"redis_sentinel_password": SECRET}, "REDIS_SENTINEL_PASSWORD REDIS"),
        ({"kafka_tls": False, "kafka_ca_file": __file__}, "KAFKA_CA_FILE KAFKA_TLS"),
        ({"kafka_key_file": __file__}, "KAFKA_KEY_FILE KAFKA_CERT_FILE"),
        ({"kafka_password": SECRET}, "KAFKA_PASSWORD KAFKA_SASL"),
        ({"kafka_sasl": "plain", "kafka_password": SECRET}, "KAFKA_SASL KAFKA_USERNAME"),
        ({"kafka_sasl": "oauthbearer"}, "KAFKA_TOKEN_FILE KAFKA_OAUTH_URL"),
        ({"kafka_sasl": "oauthbearer", "kafka_oauth_url": "http://login/token"}, "KAFKA_OAUTH_URL"),
        ({"kafka_sasl": "oauthbearer", "kafka_oauth_url": "https://login/token"}, "KAFKA_OAUTH_CLIENT_ID"),
        ({"max_calls": 10, "tenant_calls": 11}, "TENANT_CALLS MAX_CALLS"),
    ],
)
def test_wrong_and_contradictory_settings_are_refused_by_name(overrides, named):
    words = {word.strip(":.,") for word in refusal(ExecutorSettings, **EXECUTOR | overrides).split()}
    assert words >= {f"TOOLBUS_{name}" for name in named.split()}


@pytest.mark.parametrize(
    "url",
    [
        "redis://r",
        "rediss://user:p%40ss@[::1]:6380/2",
        "redis+sentinel://a:1,b:2/main",
        "rediss+cluster://a:1,b:2",
    ],
)
def test_redis_urls(url):
    assert ExecutorSettings.load(**EXECUTOR | {"redis": url}).redis.get_secret_value() == url


def test_a_password_travels_under_tls_unless_that_is_turned_off():
    login = {"kafka": "k:1", "kafka_sasl": "plain", "kafka_username": "u", "kafka_password": SECRET}
    assert KafkaSettings.load(**login).uses_tls
    assert not KafkaSettings.load(**login, kafka_tls="false").uses_tls
    assert not KafkaSettings.load(kafka="k:1").uses_tls


def test_lowering_max_calls_lowers_the_shares():
    default, small = ExecutorSettings.load(**EXECUTOR), ExecutorSettings.load(**EXECUTOR, max_calls=100)
    assert (default.max_calls, default.tenant_calls, default.tool_calls) == (8192, 2048, 4096)
    assert (small.tenant_calls, small.tool_calls) == (25, 50)


def test_every_setting_is_described():
    assert [
        name for role in ROLES for name, field in role.model_fields.items() if not field.description
    ] == []


def test_a_missing_setting_names_the_env_file_that_hides_that_of_dev(tmp_path, monkeypatch):
    (tmp_path / "own.env").touch()
    monkeypatch.setenv("TOOLBUS_ENV_FILE", str(tmp_path / "own.env"))
    with pytest.raises(SettingsError, match="add it to the file of TOOLBUS_ENV_FILE"):
        ClientSettings.load()


def test_an_unknown_option_of_a_redis_url_is_a_wrong_setting():
    with pytest.raises(SettingsError, match="option after its"):
        open_store(ExecutorSettings.load(**EXECUTOR | {"redis": "redis://r?colour=red"}))


def test_a_sinks_folder_may_be_in_the_home_folder():
    assert SinkSettings.load(sink_folder="~/audit").sink_folder == Path.home() / "audit"
