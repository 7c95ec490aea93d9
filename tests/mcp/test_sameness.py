"""Which MCP calls count as the same write."""

from toolbus import Toolbox
from toolbus.mcp.repeats import Sameness, as_read, has_null
from toolbus.testing import Harness
from toolbus_schemas.catalog import ToolInfo


def test_spellings_that_the_executor_reads_alike_share_a_key():
    session = Harness(Toolbox()).session()

    place = {"type": "object", "properties": {"x": {"type": "integer"}}}
    fields = {"n": {"type": "number"}, "at": {"type": "array", "items": place}, "note": {"type": "string"}}
    tool = ToolInfo("pay", "", {"type": "object", "properties": fields})

    def key(arguments):
        read = as_read(tool, arguments) if has_null(arguments) else arguments
        return Sameness(session, "pay", read).key(None)

    assert key({"n": 5, "at": [{}]}) == key({"at": [{"x": None}], "n": 5.0, "note": None}) != key({"n": 5.5})
    assert key({"n": 5, "at": [{}]}) == key({"at": [{}], "n": 5.0})


def test_a_null_is_dropped_under_a_pattern_of_either_dialect():
    for pattern, name in ((r"^\w+$", "Zoë"), ("(?i)^zoe$", "Zoe"), (r"^\W$", "ë")):
        fields = {"name": {"type": "string", "pattern": pattern}, "seats": {"type": "integer"}}
        tool = ToolInfo("book", "", {"type": "object", "properties": fields})
        assert as_read(tool, {"name": name, "seats": None}) == {"name": name}
