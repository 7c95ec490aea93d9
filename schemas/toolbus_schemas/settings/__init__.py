"""TOOLBUS_* settings, one class for each role."""

from toolbus_schemas.settings.base import Settings
from toolbus_schemas.settings.roles import (
    AuditSettings,
    ClientSettings,
    ExecutorSettings,
    FleetSettings,
    IssuerSettings,
    KafkaSettings,
    ShellSettings,
)
from toolbus_schemas.settings.sources import SettingsError

__all__ = [
    "AuditSettings",
    "ClientSettings",
    "ExecutorSettings",
    "FleetSettings",
    "IssuerSettings",
    "KafkaSettings",
    "Settings",
    "SettingsError",
    "ShellSettings",
]
