"""Making and rotating keys: pure changes to the three roles' JWKS documents."""

from typing import Any

from joserfc.jwk import OctKey, OKPKey

from .keys import CURVES, ROLES, VERSION, KeysError, Purpose

Documents = dict[str, dict[str, Any]]  # by role


def generate(issuer: str) -> Documents:
    documents: Documents = {role: {"toolbus": VERSION, "keys": []} for role in ROLES}
    for purpose in ROLES["executor"]:
        _add(documents, purpose, "active", issuer)
    return documents


def stage(documents: Documents, purpose: Purpose) -> None:
    """Add a key that is accepted but not yet used."""
    if _with_status(documents, purpose, "staged"):
        raise KeysError(f"A {purpose} key is already staged. Promote it first.")
    _add(documents, purpose, "staged", _with_status(documents, purpose, "active")[0].get("iss", ""))


def promote(documents: Documents, purpose: Purpose) -> None:
    """Use the staged key. The one before it is still accepted."""
    staged = _with_status(documents, purpose, "staged")
    if not staged:
        raise KeysError(f"No {purpose} key is staged. Run `toolbus keys rotate {purpose}` first.")
    for role, document in documents.items():
        if purpose in ROLES[role] and not _with_status({role: document}, purpose, "staged"):
            raise KeysError(f"{role}.json lacks the staged {purpose} key. Use the files of one rotation.")
    for key in _with_status(documents, purpose, "active"):
        key["status"] = "old"
    for key in staged:
        key["status"] = "active"


def retire(documents: Documents, purpose: Purpose) -> None:
    """Stop accepting old keys. The auditor keeps its own, or old events could not be verified."""
    in_use = {role: documents[role] for role in ("issuer", "executor")}
    old = _with_status(in_use, purpose, "old")
    if not old:
        raise KeysError(f"There is no old {purpose} key to retire.")
    for document in in_use.values():
        document["keys"] = [key for key in document["keys"] if key not in old]


def _with_status(documents: Documents, purpose: Purpose, status: str) -> list[dict[str, Any]]:
    keys = (key for document in documents.values() for key in document["keys"])
    return [key for key in keys if key["purpose"] == purpose and key["status"] == status]


def _add(documents: Documents, purpose: Purpose, status: str, issuer: str) -> None:
    curve: Any = CURVES.get(purpose)
    key = OKPKey.generate_key(curve) if curve else OctKey.generate_key(256)
    labels = {"kid": key.thumbprint()[:16], "purpose": purpose, "status": status}
    if purpose == "signing":
        labels["iss"] = issuer
    for role, holds in ROLES.items():
        if purpose in holds:
            documents[role]["keys"].append(labels | key.as_dict(private=holds[purpose]))
