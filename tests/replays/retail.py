"""The shop of tau2-retail, written from its policy.md. Each action takes the database and its arguments."""

import ast
import copy
import operator

from toolbus import ToolError

READS, WRITES = {}, {}
ADDRESS = ("address1", "address2", "city", "state", "country", "zip")


class Database:
    """A task's own view of the shared data. `changed` holds its copy of each row that it has touched."""

    def __init__(self, tables):
        self.tables, self.changed = tables, {}

    def row(self, table, key):
        if key not in self.tables[table]:
            raise ToolError("NOT_FOUND", f"No such id in {table}.")
        if (table, key) not in self.changed:
            self.changed[table, key] = copy.deepcopy(self.tables[table][key])
        return self.changed[table, key]

    def rows(self, table):
        return (self.changed.get((table, key), row) for key, row in self.tables[table].items())


def action(kind):
    return lambda function: kind.setdefault(function.__name__, function)


def require(condition, message):
    if not condition:
        raise ToolError("PRECONDITION_FAILED", message)


def first(found):
    for value in found:
        return value
    raise ToolError("NOT_FOUND", "Nothing matches.")


@action(READS)
def find_user_id_by_email(db, email: str):
    return first(user["user_id"] for user in db.rows("users") if user["email"] == email)


@action(READS)
def find_user_id_by_name_zip(db, first_name: str, last_name: str, zip: str):
    name = {"first_name": first_name, "last_name": last_name}
    return first(u["user_id"] for u in db.rows("users") if (u["name"], u["address"]["zip"]) == (name, zip))


@action(READS)
def get_user_details(db, user_id: str):
    return db.row("users", user_id)


@action(READS)
def get_order_details(db, order_id: str):
    return db.row("orders", order_id)


@action(READS)
def get_product_details(db, product_id: str):
    return db.row("products", product_id)


@action(READS)
def get_item_details(db, item_id: str):
    return first(p["variants"][item_id] for p in db.rows("products") if item_id in p["variants"])


@action(READS)
def calculate(db, expression: str):
    signs = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}

    def value(node):
        return (
            signs[type(node.op)](value(node.left), value(node.right)) if hasattr(node, "op") else node.value
        )

    return round(value(ast.parse(expression, mode="eval").body), 2)


@action(READS)
def transfer_to_human_agents(db, summary: str):
    return "Transferred."


def order_in(db, order_id, status):
    order = db.row("orders", order_id)
    require(order["status"] == status, f"The order is not {status}.")
    return order


def method_of(db, order, method_id, to_pay=0):
    method = db.row("users", order["user_id"])["payment_methods"].get(method_id)
    require(method, "The user has no such payment method.")
    require(method.get("balance", to_pay) >= to_pay, "The gift card does not cover it.")
    return method


def charge(db, order, method_id, amount):
    """A negative amount is a refund."""
    method = method_of(db, order, method_id, amount)
    if method["source"] == "gift_card":
        method["balance"] = round(method["balance"] - amount, 2)
    kind = "payment" if amount > 0 else "refund"
    order["payment_history"].append(
        {"transaction_type": kind, "amount": abs(amount), "payment_method_id": method_id}
    )


def items_of(order, item_ids):
    left, found = list(order["items"]), []
    for item_id in item_ids:
        found.append(left.pop(first(n for n, item in enumerate(left) if item["item_id"] == item_id)))
    return found


def swaps(db, order, item_ids, new_item_ids):
    """Pairs of an item and the variant to take its place, and the difference in price."""
    require(len(item_ids) == len(new_item_ids), "Each item needs one new item.")
    pairs = [
        (item, db.row("products", item["product_id"])["variants"].get(new_id))
        for item, new_id in zip(items_of(order, item_ids), new_item_ids, strict=True)
    ]
    require(all(new and new["available"] for _, new in pairs), "A new item is no available variant.")
    return pairs, round(sum(new["price"] - old["price"] for old, new in pairs), 2)


@action(WRITES)
def cancel_pending_order(db, order_id: str, reason: str):
    order = order_in(db, order_id, "pending")
    require(reason in ("no longer needed", "ordered by mistake"), "That reason is not acceptable.")
    for payment in list(order["payment_history"]):
        sign = -1 if payment["transaction_type"] == "payment" else 1
        charge(db, order, payment["payment_method_id"], sign * payment["amount"])
    order.update(status="cancelled", cancel_reason=reason)
    return order


@action(WRITES)
def modify_pending_order_address(
    db, order_id: str, address1: str, address2: str, city: str, state: str, country: str, zip: str
):
    order = order_in(db, order_id, "pending")
    order["address"] = address(address1, address2, city, state, country, zip)
    return order


@action(WRITES)
def modify_user_address(
    db, user_id: str, address1: str, address2: str, city: str, state: str, country: str, zip: str
):
    user = db.row("users", user_id)
    user["address"] = address(address1, address2, city, state, country, zip)
    return user


def address(*parts):
    return dict(zip(ADDRESS, parts, strict=True))


@action(WRITES)
def modify_pending_order_payment(db, order_id: str, payment_method_id: str):
    order = order_in(db, order_id, "pending")
    paid = order["payment_history"][0]
    require(paid["payment_method_id"] != payment_method_id, "That is the original payment method.")
    charge(db, order, payment_method_id, paid["amount"])
    charge(db, order, paid["payment_method_id"], -paid["amount"])
    return order


@action(WRITES)
def modify_pending_order_items(
    db, order_id: str, item_ids: list[str], new_item_ids: list[str], payment_method_id: str
):
    order = order_in(db, order_id, "pending")
    pairs, difference = swaps(db, order, item_ids, new_item_ids)
    charge(db, order, payment_method_id, difference)
    for item, new in pairs:
        item.update(item_id=new["item_id"], price=new["price"], options=new["options"])
    order["status"] = "pending (items modified)"
    return order


@action(WRITES)
def return_delivered_order_items(db, order_id: str, item_ids: list[str], payment_method_id: str):
    order = order_in(db, order_id, "delivered")
    items_of(order, item_ids)
    original = payment_method_id == order["payment_history"][0]["payment_method_id"]
    gift_card = method_of(db, order, payment_method_id)["source"] == "gift_card"
    require(original or gift_card, "A refund goes to the original method or a gift card.")
    order.update(status="return requested", returned=item_ids, refund_to=payment_method_id)
    return order


@action(WRITES)
def exchange_delivered_order_items(
    db, order_id: str, item_ids: list[str], new_item_ids: list[str], payment_method_id: str
):
    order = order_in(db, order_id, "delivered")
    _, difference = swaps(db, order, item_ids, new_item_ids)
    method_of(db, order, payment_method_id, difference)
    order.update(
        status="exchange requested", exchange=[item_ids, new_item_ids, payment_method_id, difference]
    )
    return order
