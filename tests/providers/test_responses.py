"""Recorded responses, and replies checked against each provider's own SDK."""

import json
from types import SimpleNamespace

import anthropic.types
import botocore.session
import pytest
from botocore.validate import validate_parameters
from google.genai import types as gemini
from openai.types.chat import ChatCompletion, ChatCompletionToolMessageParam
from openai.types.responses import Response
from openai.types.responses.response_input_item_param import FunctionCallOutput
from pydantic import TypeAdapter

from tests.arguments import bfcl
from toolbus.providers import ProposedCall, read_response

BEDROCK_MESSAGE = botocore.session.get_session().get_service_model("bedrock-runtime").shape_for("Message")
CHAT, OUTPUT = TypeAdapter(ChatCompletionToolMessageParam), TypeAdapter(FunctionCallOutput)
TOOL_RESULT = TypeAdapter(anthropic.types.ToolResultBlockParam)


# Each of these checks messages against the SDK, and gives the id, text and any error flag of each result.
def chat_results(messages):
    assert [CHAT.validate_python(message) for message in messages] == messages
    return [(message["tool_call_id"], message["content"], None) for message in messages]


def responses_results(messages):
    assert [OUTPUT.validate_python(message) for message in messages] == messages
    return [(message["call_id"], message["output"], None) for message in messages]


def anthropic_results(messages):
    [message] = messages
    blocks = [TOOL_RESULT.validate_python(block) for block in message["content"]]
    assert message == {"role": "user", "content": blocks}
    return [(block["tool_use_id"], block["content"], block["is_error"]) for block in blocks]


def gemini_results(messages):
    [message] = messages
    replies = [part.function_response for part in gemini.Content.model_validate(message).parts]
    assert all(reply.name for reply in replies)
    return [(reply.id, *reply.response.values(), "error" in reply.response) for reply in replies]


def bedrock_results(messages):
    [message] = messages
    validate_parameters(message, BEDROCK_MESSAGE)
    blocks = [block["toolResult"] for block in message["content"]]
    return [(b["toolUseId"], b["content"][0]["text"], b["status"] == "error") for b in blocks]


def chat_forms(body):
    sdk = ChatCompletion.construct(**body)  # as the client builds it
    return body["choices"][0]["message"], sdk, sdk.choices[0].message, sdk.model_dump(warnings=False)


def responses_forms(body):
    sdk = Response.construct(**body)
    return body["output"], sdk, sdk.output


def anthropic_forms(body):
    sdk = anthropic.types.Message.construct(**body)
    return {"role": "assistant", "content": body["content"]}, sdk, sdk.content


def gemini_forms(body):
    # Redacted signatures are not base64, which the SDK insists on.
    parts = [part | {"thoughtSignature": ""} for part in body["candidates"][0]["content"]["parts"]]
    sdk = gemini.GenerateContentResponse(candidates=[{"content": {"role": "model", "parts": parts}}])
    return body["candidates"][0]["content"], sdk, sdk.candidates[0].content, sdk.model_dump()


def bedrock_forms(body):
    return (body["output"]["message"],)  # boto3 returns plain dicts


RECORDED = {
    "openai_chat": (32, chat_forms, chat_results),
    "openai_compatible_chat": (31, chat_forms, chat_results),
    "openai_responses": (31, responses_forms, responses_results),
    "anthropic": (35, anthropic_forms, anthropic_results),
    "gemini": (30, gemini_forms, gemini_results),
    "bedrock_converse": (13, bedrock_forms, bedrock_results),
}


@pytest.mark.parametrize("provider", RECORDED)
def test_every_recorded_body_is_read_and_answered(provider):
    expected_calls, forms, checked = RECORDED[provider]
    total = 0
    for line in bfcl.lines(bfcl.folder("provider-responses") / f"{provider}.jsonl"):
        proposal = read_response(line["body"])
        assert proposal.calls, line["source"]
        results = [SimpleNamespace(text=f"r{n}", ok=(total + n) % 2 == 0) for n in range(len(proposal.calls))]
        total += len(results)
        messages = proposal.messages(results)
        for call, result, (id_, text, failed) in zip(proposal.calls, results, checked(messages), strict=True):
            assert call.name
            assert isinstance(json.loads(call.arguments) if "openai" in provider else call.arguments, dict)
            assert (id_, text) == (call.provider_id, result.text)
            assert failed in (None, not result.ok)
        for form in forms(line["body"]):
            other = read_response(form)
            assert (other.calls, other.messages(results)) == (proposal.calls, messages)
    assert total == expected_calls


@pytest.mark.parametrize(
    "response",
    [
        {"choices": [{"message": {"role": "assistant", "content": "Hi", "tool_calls": None}}]},
        {"role": "assistant", "content": "Hi"},
        {"role": "assistant", "content": [{"type": "server_tool_use", "id": "s", "name": "web_search"}]},
        {"output": [{"type": "web_search_call"}, {"type": "mcp_call", "name": "x", "arguments": "{}"}]},
        {"output": {"message": {"role": "assistant", "content": [{"text": "Hi"}]}}},
        {"candidates": [{"finishReason": "SAFETY"}]},
        gemini.GenerateContentResponse(prompt_feedback={"block_reason": "SAFETY"}),
    ],
)
def test_no_calls_is_an_empty_proposal(response):
    proposal = read_response(response)
    assert (proposal.calls, proposal.messages([])) == ([], [])


@pytest.mark.parametrize(
    "response",
    [
        None,
        "text",
        {},
        {"error": {"message": "overloaded"}},
        {"role": "user", "content": [{"type": "tool_use", "name": "x"}]},
        {"choices": [{"delta": {"tool_calls": []}}]},
        [{"role": "assistant", "tool_calls": [{"id": "a"}]}],
        [{"type": "function", "function": {"name": "x"}}],
    ],
)
def test_anything_else_is_an_error(response):
    with pytest.raises(ValueError, match="not a response or assistant message"):
        read_response(response)


def test_malformed_calls_are_kept_in_order():
    items = [{"id": "a"}, {"function": {"name": "x"}}, {"id": "a", "function": {"name": 3, "arguments": [1]}}]
    proposal = read_response({"role": "assistant", "tool_calls": items})
    assert proposal.calls == [
        ProposedCall("", None, "a"),
        ProposedCall("x", None, None),
        ProposedCall("", "[1]", "a"),
    ]
    assert len(chat_results(proposal.messages([SimpleNamespace(text="no", ok=False)] * 3))) == 3
    with pytest.raises(ValueError, match="3 calls"):
        proposal.messages([])


def test_a_call_that_ran_out_of_tokens_does_not_pass_for_a_whole_one():
    blocks = [{"type": "tool_use", "id": id_, "name": "delete", "input": {"table": "t"}} for id_ in "ab"]
    proposal = read_response({"role": "assistant", "content": blocks, "stop_reason": "max_tokens"})
    assert [call.arguments for call in proposal.calls] == [{"table": "t"}, "{"]
    message = {"tool_calls": [{"function": {"name": "delete", "arguments": ""}}]}
    for reason in ("length", None):
        [call] = read_response({"choices": [{"message": message, "finish_reason": reason}]}).calls
        assert call.arguments == "{"


def stopped_responses(reason):
    """A response of each provider with two whole calls."""
    uses = [{"type": "tool_use", "id": id_, "name": "delete", "input": {"n": 1}} for id_ in "ab"]
    blocks = [{"toolUse": {"toolUseId": id_, "name": "delete", "input": {"n": 1}}} for id_ in "ab"]
    parts = [{"functionCall": {"name": "delete", "args": {"n": 1}}} for _ in "ab"]
    calls = [{"function": {"name": "delete", "arguments": '{"n":1}'}} for _ in "ab"]
    items = [{"type": "function_call", "name": "delete", "arguments": '{"n":1}'} for _ in "ab"]
    return {
        "anthropic": {"role": "assistant", "content": uses, "stop_reason": reason},
        "bedrock": {"output": {"message": {"content": blocks}}, "stopReason": reason},
        "gemini": {"candidates": [{"content": {"parts": parts}, "finishReason": reason}]},
        "chat": {"choices": [{"message": {"tool_calls": calls}, "finish_reason": reason}]},
        "responses": {"output": items, "incomplete_details": {"reason": reason}},
    }


@pytest.mark.parametrize(
    ("provider", "reason", "refused"),
    [
        ("anthropic", "tool_use", [False, False]),
        ("anthropic", None, [False, True]),  # the stream broke off
        ("anthropic", "refusal", [True, True]),
        ("anthropic", "schema_enforcement_failed", [True, True]),
        ("bedrock", None, [False, True]),
        ("responses", "failed", [True, True]),
        ("bedrock", "guardrail_intervened", [True, True]),
        ("bedrock", "malformed_tool_use", [True, True]),
        ("gemini", "STOP", [False, False]),
        ("gemini", "MAX_TOKENS", [False, True]),
        ("gemini", "SAFETY", [True, True]),
        ("chat", "eos", [False, False]),
        ("chat", "content_filter", [True, True]),
        ("responses", "content_filter", [True, True]),
    ],
)
def test_the_stop_reason_decides_which_calls_stand(provider, reason, refused):
    calls = read_response(stopped_responses(reason)[provider]).calls
    assert [call.arguments == "{" for call in calls] == refused


def test_the_calls_of_a_model_that_declined_do_not_run_beside_its_fallbacks():
    response = stopped_responses("tool_use")["anthropic"]
    response["content"].insert(1, {"type": "fallback"})
    assert [call.arguments for call in read_response(response).calls] == ["{", {"n": 1}]
