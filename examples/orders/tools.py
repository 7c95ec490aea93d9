"""The shop's tools. Serve them with `toolbus dev examples.orders.tools:tools`."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from toolbus import Approval, Context, Toolbox

from .database import Database, Transaction

SUPERVISOR_ABOVE_CENTS = 50_00


class NoSuchOrder(Exception):
    pass


class NotEligible(Exception):
    pass


@asynccontextmanager
async def lifespan() -> AsyncIterator[Database]:
    yield Database(Path(os.environ.get("ORDERS_DB", ".toolbus/orders.db")))


# The model reads these errors' messages. From a write they mean that nothing happened.
tools = Toolbox(lifespan=lifespan, errors={NoSuchOrder: "NOT_FOUND", NotEligible: "PRECONDITION_FAILED"})


class SearchArgs(BaseModel):
    text: str = Field(min_length=1, max_length=100, description="Part of a product's name.")


class OrderArgs(BaseModel):
    order_id: str = Field(pattern=r"^ord_[0-9]+$", max_length=32, description="Such as ord_1.")


class Product(BaseModel):
    sku: str
    name: str
    cents: int


class Order(BaseModel):
    id: str
    sku: str
    status: Literal["placed", "shipped", "delivered", "cancelled"]
    paid_cents: int
    refunded_cents: int


class Refund(BaseModel):
    order_id: str
    cents: int


def own_order(shop: Transaction, user: str, order_id: str) -> Order:
    row = shop.order(order_id)
    if row is None or row["customer"] != user:
        raise NoSuchOrder("No such order.")
    return Order(**row)


def refundable_cents(order: Order) -> int:
    if order.status not in ("delivered", "cancelled"):
        raise NotEligible(f"The order is {order.status}. Only a delivered or cancelled one is refunded.")
    if order.refunded_cents >= order.paid_cents:
        raise NotEligible("The order is refunded in full already.")
    return order.paid_cents - order.refunded_cents


@tools.tool(effect="read", roles=["shop:read"], cache=60)
def search_products(ctx: Context[Database], args: SearchArgs) -> list[Product]:
    """Find up to ten products by name."""
    with ctx.state.transaction(ctx.tenant) as shop:
        return [Product(**row) for row in shop.products(args.text)]


@tools.tool(effect="read", roles=["shop:read"])
def get_order(ctx: Context[Database], args: OrderArgs) -> Order:
    """Read one of the customer's orders."""
    with ctx.state.transaction(ctx.tenant) as shop:
        return own_order(shop, ctx.user, args.order_id)


@tools.tool(effect="write", roles=["shop:write"], resource="order:{order_id}", idempotent=True)
def cancel_order(ctx: Context[Database], args: OrderArgs) -> Order:
    """Cancel an order that has not shipped. This does not refund it."""
    with ctx.state.transaction(ctx.tenant, write=True) as shop:
        order = own_order(shop, ctx.user, args.order_id)
        # Cancelling twice is harmless, which is what makes the tool idempotent.
        if order.status not in ("placed", "cancelled"):
            raise NotEligible(f"The order is {order.status}, so it is too late to cancel it.")
        shop.cancel(order.id)
        return own_order(shop, ctx.user, order.id)


def is_large(ctx: Context[Database], args: OrderArgs) -> bool:
    return refundable_cents(get_order(ctx, args)) > SUPERVISOR_ABOVE_CENTS


def describe_refund(ctx: Context[Database], args: OrderArgs) -> str:
    # An approval is of this text too. If the amount changes meanwhile, the supervisor is asked again.
    return f"Refund ${refundable_cents(get_order(ctx, args)) / 100:.2f} for {args.order_id}."


def find_refund(ctx: Context[Database], args: OrderArgs) -> Refund | None:
    """After a crash: the refund that this very call made, if it got as far as its commit."""
    with ctx.state.transaction(ctx.tenant) as shop:
        row = shop.refund(ctx.idempotency_key)
    return Refund(**row) if row else None


@tools.tool(
    effect="irreversible",
    roles=["shop:write"],
    resource="order:{order_id}",
    approval=Approval(roles=["supervisor"], when=is_large, summary=describe_refund),
    reconcile=find_refund,
    audit_args=["order_id"],
)
def refund_order(ctx: Context[Database], args: OrderArgs) -> Refund:
    """Pay back what is left of a delivered or cancelled order. Over $50, a supervisor has to agree."""
    with ctx.state.transaction(ctx.tenant, write=True) as shop:
        cents = refundable_cents(own_order(shop, ctx.user, args.order_id))
        shop.add_refund(ctx.idempotency_key, args.order_id, cents)
    return Refund(order_id=args.order_id, cents=cents)
