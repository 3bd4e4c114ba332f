"""The endpoint policy against stand-ins for hosted services, and against broken streams."""

import itertools
import json
import threading
import time
from email.utils import formatdate

import pytest

from kernelgym import UserError
from kernelgym.config import load_config
from kernelgym.errors import InfraError
from tests.support.endpoint import KEY, chunk, completion, stream
from tests.support.hosted import (
    CHAT,
    CONTEXT,
    Anthropic,
    DeepSeek,
    Gemini,
    NewerAnthropic,
    OpenAI,
    OpenRouter,
    UnverifiedOpenAI,
    ask,
    ask_all,
    error,
)
from trainers.config import Config
from trainers.inference.base import ChatCompletion
from trainers.inference.endpoint_request import MAX_LIMIT_CHANGES, PLACEHOLDER
from trainers.types import StopReason

WHOLE = stream(chunk(content="whole"), chunk("stop"), "[DONE]")
SERVICES = {  # the parameters that each ends up with, and how many changes that takes
    OpenAI: ({"max_completion_tokens", "temperature", "seed", "stream"}, 3),
    UnverifiedOpenAI: ({"max_completion_tokens", "temperature", "seed"}, 4),
    Anthropic: ({"max_tokens", "top_p", "seed", "stream"}, 2),
    NewerAnthropic: ({"max_tokens", "seed", "stream"}, 3),
    Gemini: ({"max_tokens", "temperature", "top_p", "stream"}, 2),
    DeepSeek: ({"max_tokens", "temperature", "top_p", "seed", "stream"}, 1),
    OpenRouter: ({"max_tokens", "top_p", "seed", "stream"}, 2),
}


def sent(endpoint):
    return [body for _, _, body in endpoint.seen]


def after(reply):
    return [*CHAT, {"role": "assistant", "content": reply}, *CHAT]


@pytest.mark.parametrize("service", SERVICES)
def test_hosted_services_work_with_the_defaults(endpoint, caplog, service):
    parameters, changes = SERVICES[service]
    too_long = [{"role": "user", "content": "x" * (CONTEXT + 1)}]
    rounds = [[CHAT], [after("<think>\nI was cut off")], [after(" \n")], [too_long]]
    *answers, overflow = ask_all(endpoint, [service()], rounds, "policy.api.retries=0")
    text = "<think>\nHm.\n</think>\n\n" * bool(service.reasoning_field) + "An answer."
    tokens = 3 if service.__name__ == "OpenRouter" else None  # only that stand-in reports its usage
    assert (answers, overflow) == ([ChatCompletion(text, StopReason.END, tokens=tokens)] * 3, None)
    assert (len(endpoint.seen), len(caplog.records)) == (changes + len(rounds), changes)
    last = sent(endpoint)[-2]
    assert last.keys() - {"model", "messages"} == parameters
    assert last.get("max_tokens", last.get("max_completion_tokens")) == service.max_output
    assert last["messages"] == after(PLACEHOLDER)


def test_anthropics_other_words_for_a_full_context(endpoint):
    assert ask(endpoint, [Anthropic()], chat=[{"role": "user", "content": "x" * (CONTEXT - 1)}]) is None


def test_refusals_that_arrive_together_cause_one_change(endpoint, caplog):
    """All eight are sent before the first is refused, so seven refusals are about parameters that have changed."""
    service, arrived = Anthropic(), threading.Barrier(8, timeout=60)

    def held(body):
        if "top_p" in body:
            arrived.wait()
        return service(body)

    settings = "policy.temperature=0.6", "policy.max_reply_tokens=9", "policy.api.retries=0"
    assert ask_all(endpoint, [held], [[CHAT] * 8], *settings) == [ChatCompletion("An answer.", StopReason.END)] * 8
    sampling = [(body.get("temperature"), body.get("top_p")) for body in sent(endpoint)]
    assert sampling == [(0.6, 0.95)] * 8 + [(0.6, None)] * 8
    assert [record.message.split(",")[0] for record in caplog.records] == ["Requests leave out top_p"]


def test_a_temperature_that_is_refused_is_left_out_with_a_warning(endpoint, caplog):
    assert ask(endpoint, [OpenAI()], "policy.temperature=0.6").text == "An answer."
    assert "leave out temperature" in caplog.text
    assert "does not support 0.6" in caplog.text


@pytest.mark.parametrize(
    ("service", "name", "value"),
    [
        (OpenAI, "top_p", 0.5),
        (OpenAI, "max_tokens", 9),
        (DeepSeek, "max_tokens", 9999),
        (UnverifiedOpenAI, "stream", True),
        (Gemini, "frequency_penalty", 1),
    ],
)
def test_the_users_own_field_is_never_changed(endpoint, service, name, value):
    with pytest.raises(UserError, match=f"400.*Change or remove {name} in policy.api.body"):
        ask(endpoint, [service()], f"policy.api.body.{name}={value}")
    assert {body[name] for body in sent(endpoint)} == {value}


def test_our_field_gives_way_to_the_users(endpoint):
    ask(endpoint, [Anthropic()], "policy.api.body={temperature: 1, max_completion_tokens: 9}")
    assert sent(endpoint)[-1].keys() == {"model", "messages", "temperature", "max_completion_tokens", "seed", "stream"}


def test_a_service_that_refuses_everything_is_not_asked_for_ever(endpoint):
    def refuse(body):
        limit = body.get("max_tokens") or body["max_completion_tokens"]
        names = "seed, top_p, temperature, stream, max_tokens, max_completion_tokens"
        return 400, error(f"No {names}. This model supports at most {limit - 1} completion tokens."), {}

    with pytest.raises(UserError, match="No seed"):
        ask(endpoint, [refuse])
    assert len(endpoint.seen) == 6 + MAX_LIMIT_CHANGES


@pytest.mark.parametrize(
    ("status", "refusal"),
    [
        (400, error("The upstream model has no such seeds")),
        (400, error("`max_tokens` must be greater than `thinking.budget_tokens`")),
        (403, error("You may not stream")),
        (422, {"detail": [{"loc": ["body", "user"], "msg": "Field required", "input": "seed top_p"}]}),
    ],
)
def test_other_refusals_change_nothing(endpoint, status, refusal):
    with pytest.raises(UserError, match=f"with {status}") as caught:
        ask(endpoint, [(status, refusal, {})])
    assert len(endpoint.seen) == 1
    assert ("policy.max_reply_tokens" in str(caught.value)) == ("max_tokens" in str(refusal))


@pytest.mark.parametrize(
    ("refusal", "name"),
    [
        ((422, {"detail": [{"loc": ["body", "seed"], "msg": "Extra inputs are not permitted"}]}, {}), "seed"),
        ((501, [b"Streaming is not implemented"], {}), "stream"),
        (stream({"error": {"code": 400, "message": "top_p is not supported"}}), "top_p"),
    ],
)
def test_other_shapes_of_refusal(endpoint, refusal, name):
    assert ask(endpoint, [refusal, completion("ok")], "policy.api.retries=0").text == "ok"
    first, second = sent(endpoint)
    assert first.keys() - second.keys() == {name}


PART = chunk(content="a part, about the context window")
BROKEN = {
    "ends early": stream(PART),
    "ends inside an event": stream(PART, b'data: {"choices": [{"finish_reason": "stop"'),
    "done with no reason": stream(PART, "[DONE]"),
    "loses its connection": stream(PART, headers={"Content-Length": "9999"}),
    "is empty": stream(b""),
    "garbled chunk": stream(PART, "{no", chunk("stop"), "[DONE]"),
    "half a completion": (200, [json.dumps(completion("the context window")[1]).encode()[:-9]], {}),
    "no resources": stream(PART, chunk("insufficient_system_resource"), "[DONE]"),
    "no resources, not streamed": completion("a part", "insufficient_system_resource"),
    "provider lost": stream(PART, chunk("error") | {"error": {"code": "server_error", "message": "Gone"}}),
    "error in a choice": stream(PART, {"choices": [{"error": {"code": 502}, "finish_reason": "stop"}]}, "[DONE]"),
    "error in a list": stream(PART, [{"error": {"code": 503, "message": "Overloaded"}}], chunk("stop")),
    "late 400": stream(PART, {"error": {"code": 400, "message": "The stream broke"}}, chunk("stop"), "[DONE]"),
    "early 400": stream({"error": {"code": 400, "message": "Provider returned error"}}),
    "overloaded": (529, error("Overloaded"), {}),
    "quota of input": (429, [{"error": {"code": 429, "message": "Your input token count exceeds the quota"}}], {}),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_reply_is_asked_for_again(endpoint, waits, fault):
    assert ask(endpoint, [BROKEN[fault], WHOLE]) == ChatCompletion("whole", StopReason.END)
    first, second = sent(endpoint)
    assert (first, len(waits)) == (second, 1)


def test_a_stream_that_always_breaks_is_our_failure(endpoint, waits):
    with pytest.raises(InfraError, match=r"failed 3 times.*no finish_reason"):
        ask(endpoint, [stream(PART)], "policy.api.retries=2")


def slowly(pieces):
    status, _, headers = stream()
    return status, (time.sleep(0.05) or piece for piece in pieces), headers


def test_text_puts_the_timeout_off_and_keep_alive_comments_do_not(endpoint):
    with pytest.raises(InfraError, match=r"no text came for 0\.2 seconds"):
        ask(endpoint, [slowly(itertools.repeat(b": keep-alive\n\n"))], "policy.api.timeout=0.2", "policy.api.retries=0")
    _, pieces, _ = stream(*[chunk(reasoning=".")] * 30, chunk("stop", content="ok"))
    assert ask(endpoint, [slowly(pieces)], "policy.api.timeout=1.2", "policy.api.retries=0").text.endswith("ok")


@pytest.mark.parametrize(
    ("response", "text", "stop"),
    [
        (stream(chunk(reasoning="a"), chunk("length", content="\n")), "<think>\na", StopReason.LENGTH),
        (stream(chunk(reasoning="a"), chunk("length", content="b")), "<think>\na\n</think>\n\nb", StopReason.LENGTH),
        (stream(chunk(reasoning="a"), chunk("stop")), "<think>\na\n</think>\n\n", StopReason.END),
        (stream(chunk("length", content="b", reasoning=""), chunk("stop")), "<think>\nb", StopReason.LENGTH),
        (stream(chunk("content_filter", content="b")), "<think>\nb", StopReason.LENGTH),
        (stream(chunk("eos", content=[{"type": "text", "text": "b"}])), "b", StopReason.END),
        (
            stream({"choices": [{"index": 1, "delta": {"content": "a"}}]}, chunk("stop", content="b")),
            "b",
            StopReason.END,
        ),
        (stream(b"event: ping\r\ndata: 1\r\n\r\n", chunk("stop", content="b")), "b", StopReason.END),
        (stream(chunk("stop", content="b"), headers={"Content-Type": "text/plain"}), "b", StopReason.END),
        (stream(chunk("stop", content="é\u2028b")), "é\u2028b", StopReason.END),
        (
            (400, error("Could not finish the message because max_tokens or model output limit was reached."), {}),
            "",
            StopReason.LENGTH,
        ),
    ],
)
def test_how_a_reply_ends(endpoint, response, text, stop):
    assert ask(endpoint, [response], "policy.api.retries=0") == ChatCompletion(text, stop)


def test_a_cut_off_reply_that_is_known_to_be_no_thinking_stays_as_it_is(endpoint):
    assert ask(endpoint, [completion("b", "length")], "policy.enable_thinking=false").text == "b"
    assert ask(endpoint, [completion("a</think>b", "length")]).text == "a</think>b"


def test_a_full_context_that_is_reported_inside_a_stream(endpoint):
    assert ask(endpoint, [stream(error("Too many tokens", "messages", "context_length_exceeded"))]) is None


def test_the_key_reaches_no_warning_and_no_reply(endpoint, waits, caplog):
    script = [
        (400, error(f"{KEY} may not set seed"), {}),
        stream({"error": {"message": "x" * 490 + KEY}}),
        stream(chunk(content=KEY[:9]), chunk("stop", content=KEY[9:])),
    ]
    assert ask(endpoint, script).text == "[key]"
    assert (caplog.text.count("[key]"), KEY[:9] in caplog.text) == (2, False)


def test_retries_back_off_and_obey_retry_after(endpoint, waits):
    script = [(500, {}, {}), None, (200, {"error": "upstream"}, {}), (429, {}, {"Retry-After": "77"}), completion("ok")]
    assert ask(endpoint, script, "policy.api.body={seed: null, reasoning_effort: low}").text == "ok"
    assert [int(seconds) for seconds in waits] == [1, 2, 4, 77]
    path, authorization, body = endpoint.seen[-1]
    assert (path, authorization, body["reasoning_effort"]) == ("/v1/chat/completions", f"Bearer {KEY}", "low")
    assert "seed" not in body
    dated, vague = ((429, {}, {"Retry-After": when}) for when in (formatdate(time.time() + 300, usegmt=True), "soon"))
    ask(endpoint, [dated, vague, completion("ok")])
    assert (waits[-2], int(waits[-1])) == (pytest.approx(300, abs=30), 2)


@pytest.mark.parametrize(("status", "raised", "requests"), [(401, UserError, 1), (503, InfraError, 3)])
def test_errors_name_the_cause_and_not_the_key(endpoint, waits, status, raised, requests):
    with pytest.raises(raised, match=rf"{status}.*Bad key \[key\]") as caught:
        ask(endpoint, [(status, {"error": f"Bad key {KEY}"}, {})], "policy.api.retries=2")
    assert (len(endpoint.seen), KEY in str(caught.value)) == (requests, False)


@pytest.mark.parametrize(
    "override", [f"key_env={KEY}", f"url=http://me:{KEY}@h/v1", f"url=http://h/?key={KEY}", f"key={KEY}"]
)
def test_a_key_in_the_config_is_refused_without_being_shown(override):
    with pytest.raises(UserError, match="key_env") as caught:
        load_config(Config, "quickstart", [f"policy.api.{override}"])
    assert KEY not in str(caught.value)


def test_reasoning_fields_cut_off_replies_and_a_full_context(endpoint):
    for field in "reasoning", "reasoning_content":
        assert ask(endpoint, [completion("b", **{field: "a"})]).text == "<think>\na\n</think>\n\nb"
    cut = ask(endpoint, [completion(None, "length", reasoning="a")])
    assert (cut.text, cut.stop) == ("<think>\na", StopReason.LENGTH)
    assert ask(endpoint, [(400, {"error": "This model's maximum context length is 9 tokens"}, {})]) is None
