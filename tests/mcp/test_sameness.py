"""Which MCP calls count as the same write."""

from toolbus import Toolbox
from toolbus.mcp.repeats import Sameness
from toolbus.testing import Harness


def test_spellings_that_the_executor_reads_alike_share_a_key():
    session = Harness(Toolbox()).session()

    def key(arguments):
        return Sameness(session, "pay", arguments).key(None)

    assert key({"n": 5, "at": [{}]}) == key({"at": [{}], "n": 5.0}) != key({"n": 5.5})
