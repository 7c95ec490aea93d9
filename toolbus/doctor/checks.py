"""What all checks share."""

from dataclasses import dataclass
from typing import Literal

from toolbus_schemas.settings import AuditSettings, ClientSettings, ExecutorSettings, IssuerSettings

# The ledger compares the time of sending with Redis's clock, to tell whether it can have forgotten a write.
MOST_SKEW_SECONDS = 1


@dataclass(frozen=True)
class Check:
    status: Literal["ok", "warning", "failed", "skipped"]
    check: str
    detail: str  # of a failure, with its remedy


@dataclass(frozen=True)
class Roles:
    """The settings of each role that has its own ones set here."""

    client: ClientSettings | None
    issuer: IssuerSettings | None
    executor: ExecutorSettings | None
    auditor: AuditSettings | None

    @staticmethod
    def load(service: str | None) -> Roles:
        executing = ExecutorSettings.given("executor_keys") or ExecutorSettings.given("redis")
        return Roles(
            ClientSettings.load(service=service) if ClientSettings.given("kafka") else None,
            IssuerSettings.load() if IssuerSettings.given("issuer_keys") else None,
            ExecutorSettings.load() if executing else None,
            AuditSettings.load() if AuditSettings.given("auditor_keys") else None,
        )

    @property
    def service(self) -> str | None:
        return self.client.service if self.client else None


def skew(theirs: float, asked: float, answered: float) -> float:
    """The least by which a clock is ahead of ours, if it read `theirs` while we waited. Behind is below 0."""
    return theirs - min(max(theirs, asked), answered)


def clock_check(name: str, whose: str, seconds: float) -> Check:
    if abs(seconds) <= MOST_SKEW_SECONDS:
        return Check("ok", name, f"{whose} clock is within {MOST_SKEW_SECONDS} s of this machine's.")
    how = f"{abs(seconds):.1f} s {'ahead of' if seconds > 0 else 'behind'}"
    return Check("failed", name, f"{whose} clock is {how} this machine's. Keep both in time with NTP.")
