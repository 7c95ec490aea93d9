"""Python values as a call's arguments."""

import json
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field, Secret, SecretBytes, SecretStr, computed_field, field_serializer

from toolbus.client.encoding import encode_arguments


class Lookup(BaseModel):
    keys: list[str]
    token: SecretStr = Field(SecretStr("private"), exclude=True)


class Login(BaseModel):
    password: SecretStr


class Revealed(Login):
    @field_serializer("password", when_used="json")
    def reveal(self, password):
        return password.get_secret_value()


class Pin(Secret[str]):
    def _display(self):
        return "[hidden]"


class Derived(BaseModel):
    @computed_field
    def token(self) -> SecretStr:
        return SecretStr("x")


class Node(BaseModel):
    parent: Node | None = Field(None, exclude=True)


LOOP = Node()
LOOP.parent = LOOP


@dataclass
class Holder:
    password: SecretStr


@pytest.mark.parametrize(
    ("value", "sent"),
    [
        (Lookup(keys=["***"]), {"keys": ["***"]}),
        (Revealed(password="open"), {"password": "open"}),
        (LOOP, {}),
        ({(1, 2): 3}, {"1,2": 3}),
        (Decimal(100).normalize(), "100"),
        ([Holder(iter([1])), iter([2]), {date(2027, 1, 4): 3}], [{"password": [1]}, [2], {"2027-01-04": 3}]),
    ],
)
def test_a_value_is_sent_whole(value, sent):
    assert json.loads(encode_arguments({"a": value})) == {"a": sent}


@pytest.mark.parametrize(
    "value",
    [
        SecretStr("x"),
        [Login(password="x")],
        Holder(SecretStr("x")),
        {SecretStr("x"): 1},
        Pin("1234"),
        Derived(),
        SecretBytes(b"x"),
    ],
)
def test_a_secret_is_not_sent_as_asterisks(value):
    with pytest.raises(TypeError, match="get_secret_value"):
        encode_arguments({"a": value})
