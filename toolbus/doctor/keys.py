"""Whether each key file can be used, and whether those at hand fit together."""

import json
from pathlib import Path
from typing import Any

from toolbus_schemas.keys import KeyFile, KeysError

from .checks import Check, Roles

# Who uses a key, and who must then hold its other half.
_PAIRS = (
    ("signing", "issuer", "executor"),
    ("fleet", "issuer", "executor"),
    ("audit", "executor", "auditor"),
)


def check_keys(roles: Roles) -> list[Check]:
    paths: dict[str, Path] = {
        role: getattr(settings, f"{role}_keys")
        for role in ("issuer", "executor", "auditor")
        if (settings := getattr(roles, role))
    }
    if not paths:
        return [Check("skipped", "keys", "No key file is set. An agent service needs none.")]
    checks, held = [], {}
    for role, path in paths.items():
        try:
            KeyFile(path, role)
        except KeysError as error:
            checks.append(Check("failed", f"{role} keys", str(error)))
        else:
            held[role] = json.loads(path.read_bytes())["keys"]
            checks.append(Check("ok", f"{role} keys", f"{path} can be used."))
    return checks + [_fit(held, *pair) for pair in _PAIRS]


def _fit(held: dict[str, list[dict[str, Any]]], purpose: str, user: str, peer: str) -> Check:
    name = f"{purpose} key"
    if user not in held or peer not in held:
        return Check("skipped", name, f"Comparing it needs both the {user}'s and the {peer}'s key file.")
    known = set(map(_public, held[peer]))
    for key in held[user]:
        if key["purpose"] == purpose and key.get("status") != "old" and _public(key) not in known:
            return Check(
                "failed" if key.get("status") == "active" else "warning",
                name,
                f"The {peer}'s file lacks the {user}'s {key.get('status')} key {key['kid']}. "
                f"Hand out {user}.json and {peer}.json from the same folder of `toolbus keys`.",
            )
    return Check("ok", name, f"The {peer} knows the one that the {user} uses.")


def _public(key: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(key.get(part) for part in ("kid", "purpose", "x", "iss"))
