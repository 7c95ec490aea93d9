"""What every adapter does, on the real frameworks."""

import pytest
from agents import UserError

from tests.frameworks.drivers import LangGraph, OpenAIAgents, PydanticAI, calls
from toolbus import Refused
from toolbus.providers import portable_name

PING = portable_name("shop.ping")
DRIVERS = [OpenAIAgents, PydanticAI, LangGraph]


@pytest.fixture(params=DRIVERS)
def agent(request, shop):
    return request.param(shop)


async def test_the_model_gets_the_sessions_tools_and_their_results(agent, shop):
    await agent.ask(calls("look 1", f"{PING} 2"))
    assert agent.offered == ["look", "meet", "book", "undo", PING, "refund"]
    assert agent.read == ["look 1", "shop.ping 2"]


async def test_a_response_is_one_step_in_order(agent, shop):
    await agent.ask(calls("look 1", "book 2", "look 3", "book 4"), calls("look 5"))
    order = ["look 1", "book 2", "look 3", "book 4", "look 5"]
    assert shop.log == [entry for label in order for entry in (f"> {label}", label)]
    assert agent.read == order
    assert len(set(shop.sent[:4])) == 1
    assert len(set(shop.sent)) == 2
    assert len({run for run, _ in shop.sent}) == 1


async def test_reads_run_side_by_side_also_next_to_a_write(agent):
    await agent.ask(calls("book 1", "meet 2", "meet 3"))
    assert agent.read == ["book 1", "meet 2", "meet 3"]


@pytest.mark.parametrize("id_", ["call_0", ""])
async def test_steps_differ_whatever_the_call_ids(agent, shop, id_):
    book, undo, ping = (("book", "{}", id_), ("undo", "{}", id_), (PING, "{}", id_))
    await agent.ask([book], [undo], [book], [ping, ping], [ping])
    assert shop.done == agent.read == ["book 0", "undo 0", "book 0"] + ["shop.ping 0"] * 3
    assert len(set(shop.sent)) == 5


async def test_a_write_is_not_repeated_in_a_run_but_is_in_the_next(agent, shop):
    await agent.ask(calls("book 1"), calls("book 1"))
    assert agent.read[1].startswith("Not run again")
    await agent.ask(calls("book 1"))
    assert shop.done == ["book 1", "book 1"]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("driver", DRIVERS)
async def test_a_pause_lasts_until_an_approver_decides(shop, driver, streamed):
    agent = driver(shop, streamed)
    await agent.ask(calls("look 1"), calls(f"{PING} 2", "book 3", "refund 4"), calls("look 5"))
    [request] = await shop.desk.list()
    assert agent.paused == [request.id]
    for _ in range(2):
        await agent.resume()
        assert agent.paused == [request.id]
    assert shop.done == ["look 1", "shop.ping 2", "book 3"]

    await shop.decide()
    await agent.resume()
    assert agent.paused == []
    assert shop.done == agent.read == ["look 1", "shop.ping 2", "book 3", "refund 4", "look 5"]
    assert len({run for run, _ in shop.sent}) == 1


async def test_a_resume_days_later_repeats_no_write(agent, shop):
    await agent.ask(calls(f"{PING} 1", "book 2", "refund 3"))
    shop.harness.clock.advance(5 * 24 * 3600)
    await shop.decide()
    await agent.resume()
    assert shop.done == agent.read == ["shop.ping 1", "book 2", "refund 3"]


async def test_two_requests_are_decided_one_after_the_other(agent, shop):
    await agent.ask(calls("refund 1", "refund 2"))
    first, second = agent.paused
    await shop.desk.decide(first, approve=True)
    await agent.resume()
    assert (agent.paused, shop.done) == ([second], ["refund 1"])
    await shop.decide(approve=False, reason="Too much.")
    await agent.resume()
    assert (agent.paused, shop.done, agent.read[0]) == ([], ["refund 1"], "refund 1")
    assert "APPROVAL_DENIED" in agent.read[1] and "Too much." in agent.read[1]


@pytest.mark.parametrize("approved", [False, True])
async def test_a_rejection_in_the_framework_withdraws_the_request(agent, shop, approved):
    await agent.ask(calls("refund 1"), calls("look 2"))
    if approved:
        await shop.decide()
    await agent.resume(False)
    assert (agent.paused, await shop.desk.list(), shop.done) == ([], [], ["look 2"])
    assert len({run for run, _ in shop.sent}) == 1
    asked = next(event for event in shop.harness.audit if event["tool"] == "refund")
    assert (await shop.harness.client.run(shop.session()).resume(asked["call_id"])).code == "CANCELLED"


async def test_the_state_holds_no_session(agent, shop):
    await agent.ask(calls("book 1", "refund 2"))
    await agent.resume()
    assert "book 1" in agent.saved
    for session in agent.sessions:
        _, key, *envelope = session.dumps().split(".")
        assert not any(part in agent.saved for part in (key, *envelope, session._key.decode("latin1")))


async def test_arguments_reach_the_fleet_as_written(agent, shop):
    wrong = ['{"n": "3"}', '{"n": 1, "n": 2}', '{"n": 4', '{"n": NaN}', '{"m": 1}', "[1]", '{"n":1}{"n":2}']
    await agent.ask([("book", text, f"c{n}") for n, text in enumerate(wrong)])
    assert [text.split(":")[0] for text in agent.read] == ["Error INVALID_ARGS"] * len(wrong)
    assert [event["code"] for event in shop.harness.audit] == ["INVALID_ARGS"] * len(wrong)
    assert shop.log == []


async def test_arguments_that_only_the_fleet_can_read_run_and_pause(agent, shop):
    await agent.ask([("book", '"{\\"n\\": 1}"', "a"), ("refund", "", "b")])
    await agent.resume()
    assert (len(agent.paused), shop.done) == (1, ["book 1"])
    await shop.decide()
    await agent.resume()
    assert (agent.paused, shop.done) == ([], ["book 1", "refund 0"])


@pytest.mark.parametrize("then", [True, False])
@pytest.mark.parametrize("first", [True, False])
async def test_a_decision_that_the_fleet_refuses_can_be_made_anew(agent, shop, monkeypatch, first, then):
    await agent.ask(calls("refund 1"))
    await shop.decide()
    expired = shop.session()
    shop.harness.clock.advance(3600)
    client = await shop.new_client()
    await client.run(shop.session()).catalog()  # so that only the decision reaches the fleet

    async def connect():
        return client, expired

    with monkeypatch.context() as patch:
        patch.setattr(agent, "connect", connect)
        for _ in range(2):
            with pytest.raises((Refused, UserError), match="UNAUTHENTICATED"):
                await agent.resume(first)
    await agent.resume(then)
    assert (agent.paused, shop.done) == ([], ["refund 1"] * then)


@pytest.mark.parametrize("yes", [True, False])
async def test_a_tool_that_is_disabled_during_the_pause_ends_no_run(agent, shop, yes):
    await agent.ask(calls("refund 1"), calls("look 2"))
    await shop.decide()
    await shop.harness.client.operator(shop.harness.session(tenant="*", kind="operator")).disable("writes")
    await agent.resume(yes)

    assert (agent.paused, shop.done, agent.offered) == ([], ["look 2"], ["look", "meet"])
