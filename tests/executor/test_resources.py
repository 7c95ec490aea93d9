"""From a tool's `resource` option and a call's arguments to the keys."""

import json
from decimal import Decimal
from enum import Enum

import pytest
from pydantic import BaseModel, Field, RootModel

from toolbus_executor.arguments import Arguments
from toolbus_executor.resources import Resources

Region = Enum("Region", {"EU": "eu"}, type=str)


class Order(BaseModel):
    order_id: str = Field("o1", alias="orderId")
    lines: list[str] = []


class Args(BaseModel):
    region: Region = Region.EU
    amount: Decimal = Decimal(0)
    order: Order | None = None
    account: RootModel[str] | None = None
    wrapped: RootModel[Order] | None = None
    ids: list[str] | None = None


BY_MODEL = Arguments.from_model(Args)


def keys(resource, sent, arguments=BY_MODEL):
    return Resources(resource, arguments).of(None, arguments.read(json.dumps(sent).encode())[1])


@pytest.mark.parametrize(
    ("resource", "sent", "key"),
    [
        ("r:{region}", {"region": "eu"}, "r:eu"),
        ("a:{amount}", {"amount": "70.00"}, "a:70"),
        ("a:{amount}", {"amount": 70}, "a:70"),
        ("o:{order.orderId}", {"order": {"orderId": "7"}}, "o:7"),
        ("o:{order.orderId}", {}, "o:None"),
        ("a:{account}", {"account": "x"}, "a:x"),
        ("o:{wrapped.orderId}", {"wrapped": {"orderId": "7"}}, "o:7"),
        ("o:{order.orderId[0]}", {"order": {"orderId": "ab"}}, "o:a"),
        ("{{o}}:{ids[1]}:end", {"ids": ["a", "b"]}, "{o}:b:end"),
    ],
)
def test_a_template_gives_one_key_for_models_and_dicts(resource, sent, key):
    assert keys(resource, sent) == (key,)
    if "amount" not in sent:
        assert keys(resource, sent, Arguments.from_schema(BY_MODEL.schema)) == (key,)


def test_a_function_may_give_an_enum():
    assert keys(lambda args: args.region, {}) == ("eu",)


@pytest.mark.parametrize("name", ["ids", "order.lines"])
def test_a_template_cannot_take_a_list_for_one_thing(name):
    with pytest.raises(ValueError, match=f"lock the list {name} as one thing"):
        Resources(f"o:{{{name}}}", BY_MODEL)
