"""Logged requests against the code behind vLLM's four endpoints. No engine is started."""

import asyncio
import copy
import itertools
import json
from types import SimpleNamespace

import pytest
from transformers import LlamaConfig

from ddtree.engine.text import output_text
from ddtree.experiments.data import Encoder
from ddtree.prompts import encode
from tests.cli import write_jsonl
from tests.experiments.data.chat import AGENT, PLAIN, VOCAB, byte_fallback_tokenizer, make_tokenizer
from tests.experiments.data.common import assistant, load, user

vllm = pytest.importorskip("vllm", reason="needs vLLM: run `make test-vllm`")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CONTEXT = 2048
IS_0_35 = vllm.__version__.startswith("0.35.")
# This shows every field that a template is given, in its order.
ECHO = """\
{{ tools | tojson }}{{ documents | tojson }}
{{ [enable_thinking, reasoning_effort, style] | map('string') | list }}
{{ add_generation_prompt }}{{ messages | tojson }}{# Without this word, no content can be continued. #}"""
UNUSED = "{% if false %}BODY{% endif %}" + ECHO
TEMPLATES = {
    "plain": PLAIN,
    "agent": AGENT,
    "echo": ECHO,
    **{
        name: UNUSED.replace("BODY", body)
        for name, body in {
            "knows developer": "{{ 'developer' }}",
            "loop": "{% for m in messages %}{% for p in m['content'] | list %}{% endfor %}{% endfor %}",
            "copied": "{% set a = messages[1:] %}{% set n = namespace(b=a) %}"
            "{% for m in n.b %}{% for p in m.content %}{% endfor %}{% endfor %}",
            "named content": "{% for p in content %}{% endfor %}",
            "keyword": "{% macro f(x) %}{% for p in x %}{% endfor %}{% endmacro %}"
            "{% for m in messages %}{{ f(x=m.content) }}{% endfor %}",
            "loop that vLLM misses": "{% for m in messages %}{% set c = m.content %}"
            "{% for p in c %}{% endfor %}{% endfor %}",
            "other macro": "{% macro f(content) %}{% for p in content %}{% endfor %}{% endmacro %}",
        }.items()
    },
}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def called(arguments):
    call = {"type": "function", "index": 0, "id": "c1", "function": {"name": "add", "arguments": arguments}}
    return [user("Add"), said("assistant", None, tool_calls=[call]), said("tool", "3", tool_call_id="c1")]


SCHEMA = {"type": "object", "properties": {"y": {"type": "integer", "default": None}, "x": {}}}
TOOLS = [
    {"function": {"parameters": SCHEMA, "strict": True, "name": "add", "description": "Adds", "owner": "me"}},
    {"type": "function", "defer_loading": True, "function": {"name": "now"}, "cache_control": {}},
]
HEADER = "x-anthropic-billing-header: cch=1"
MESSAGES = {
    "user": [user(" é 天\n")],
    "developer": [said("developer", "Be brief", name="boss"), user("Hi")],
    "system and developer": [said("system", parts("A", "", "B")), said("developer", "C"), user("Hi")],
    "late developer": [user("Hi"), assistant("Yes"), said("developer", "Stop"), user("Go")],
    "two systems": [said("system", "A"), said("system", "B"), user("Hi")],
    "billing header": [said("system", parts(HEADER, f"{HEADER}\nBe brief")), user("Hi")],
    "parts": [user(parts("a", "", "b"))],
    "refusal": [user("a"), said("assistant", None, refusal="No"), user("b")],
    "refusal part": [user("a"), assistant([{"type": "refusal", "refusal": "No"}]), user("b")],
    "reasoning": [user("a"), said("assistant", "b", reasoning="r", tool_calls=[]), user("c")],
    "reasoning_content": [user("a"), said("assistant", "", reasoning_content="r"), user("c")],
    "unknown keys": [said("user", "a", name="Ann", task="query", weight=1, reasoning="r", tool_call_id="c")],
    "call": called('{"y": 2, "x": "é"}'),
    "call without arguments": called(""),
    "call with broken arguments": called('{"x": '),
    "call with a list": called("[1]"),
    "result in parts": [*called("{}")[:2], said("tool", parts("1", "", "2"), tool_call_id="c1", name="add")],
    "tool reference": [
        *called("{}")[:2],
        said("tool", [{"type": "tool_reference", "name": "now"}], tool_call_id="c1"),
    ],
    "function role": [user("a"), assistant("b"), said("function", "3", name="add")],
}
HI = {"messages": [user("Hi")]}
PREFILLED = {"messages": [user("Hi"), assistant("Well")], "add_generation_prompt": False}
CHATS = {
    **{name: {"messages": messages} for name, messages in MESSAGES.items()},
    "tools": HI | {"tools": TOOLS},
    "tools not chosen": HI | {"tools": TOOLS, "tool_choice": "none"},
    "no tools": HI | {"tools": []},
    "arguments": HI | {"chat_template_kwargs": {"enable_thinking": False, "style": "auto"}},
    "no effort": HI | {"reasoning_effort": "none"},
    "effort": HI | {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
    "documents": HI | {"documents": [{"title": "T", "text": "D"}]},
    "special tokens": HI | {"add_special_tokens": True},
    "no generation prompt": PREFILLED,
    "continued": PREFILLED | {"continue_final_message": True},
    "cut": HI | {"truncate_prompt_tokens": 5},
    "cut right": HI | {"truncate_prompt_tokens": 5, "truncation_side": "right"},
}
COMPLETIONS = [
    {"prompt": "<start>user\nHi<end>"},
    {"prompt": "Once", "add_special_tokens": False},
    {"prompt": ["One", "Two"]},
    {"prompt": [5, 6]},
    {"prompt": [[5, 6], [7]]},
    {"prompt": "Once upon a time", "truncate_prompt_tokens": 4},
    {"prompt": "Once upon a time", "truncate_prompt_tokens": 4, "truncation_side": "left"},
    {"prompt": "a" * CONTEXT + "b", "truncate_prompt_tokens": -1, "max_tokens": 48},
]


class Endpoints:
    def __init__(self, folder):
        from vllm.config import ModelConfig, VllmConfig
        from vllm.renderers import renderer_from_config

        config = LlamaConfig(vocab_size=VOCAB, max_position_embeddings=CONTEXT, num_hidden_layers=1)
        config.architectures = ["LlamaForCausalLM"]
        config.save_pretrained(folder)
        make_tokenizer(PLAIN).save_pretrained(folder)
        self.model_config = ModelConfig(str(folder), dtype="float32")
        self.renderer = renderer_from_config(VllmConfig(model_config=self.model_config))

    def server(self, template):
        from vllm.renderers.online_renderer import OnlineRenderer

        options = {"request_logger": None, "enable_auto_tools": True, "tool_parser": "hermes"}
        if hasattr(self.renderer, "set_chat_template_config"):  # from vLLM 0.36 on
            from vllm.renderers.types import ChatTemplateConfig

            self.renderer.set_chat_template_config(ChatTemplateConfig(chat_template=template))
        else:
            options |= {"chat_template": template, "chat_template_content_format": "auto"}
        return OnlineRenderer(self.model_config, self.renderer, **options)

    def chat(self, template, body):
        """The prompt's token ids, or None if the template refuses it."""
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.exceptions import VLLMValidationError

        request = ChatCompletionRequest(**copy.deepcopy(body))
        try:
            _, (prompt,) = asyncio.run(self.server(template).render_chat(request))
        except VLLMValidationError:
            return None
        return prompt["prompt_token_ids"]

    def messages(self, template, body):
        from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
        from vllm.entrypoints.anthropic.serving import (
            AnthropicServingMessages,
            DisabledThinkingEffortResolver,
        )

        server, request = self.server(template), AnthropicMessagesRequest(**body)
        chat = AnthropicServingMessages.to_chat_completion_request(
            request,
            merge_inline_system=AnthropicServingMessages._should_merge_inline_system(server),
            disabled_thinking_effort=asyncio.run(DisabledThinkingEffortResolver(server).resolve_for(request)),
        )
        _, (prompt,) = asyncio.run(server.render_chat(chat))
        return prompt["prompt_token_ids"]

    def responses(self, template, body):
        from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

        rendered = asyncio.run(self.server(template).render_responses(ResponsesRequest(**body)))
        return rendered.engine_input["prompt_token_ids"]

    def completions(self, body):
        from vllm.entrypoints.openai.completion.protocol import CompletionRequest

        prompts = asyncio.run(self.server(None).render_completion(CompletionRequest(**body)))
        return [prompt["prompt_token_ids"] for prompt in prompts]


@pytest.fixture(scope="module")
def endpoints(tmp_path_factory):
    return Endpoints(tmp_path_factory.mktemp("target"))


def from_log(folder, tokenizer, url, body):
    examples = load(write_jsonl(folder / "log.jsonl", [{"url": url, "body": body}]), row_settings=True)
    return [Encoder(tokenizer, {}, VOCAB, CONTEXT).requests(example)[0].ids for example in examples]


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_logs_and_the_api_get_the_chat_endpoints_tokens(endpoints, tmp_path, template):
    tokenizer = make_tokenizer(template)
    refused = []
    for name, body in CHATS.items():
        untouched = json.dumps(body)
        expected = endpoints.chat(template, body)
        if expected is None:
            refused.append(name)
            with pytest.raises(ValueError, match="chat template refuses"):
                from_log(tmp_path, tokenizer, "/v1/chat/completions", body)
            continue
        (found,) = from_log(tmp_path, tokenizer, "/v1/chat/completions", body)
        assert tokenizer.decode(found) == tokenizer.decode(expected) and found == expected, name
        if body.keys() <= {"messages", "tools"}:
            assert encode(body["messages"], tokenizer, tools=body.get("tools")) == expected, name
        assert json.dumps(body) == untouched
    assert set(refused) <= {"two systems", "continued"}


@pytest.mark.parametrize("body", COMPLETIONS)
def test_logs_get_the_completions_endpoints_tokens(endpoints, tmp_path, body):
    if body.get("truncation_side") == "left" and IS_0_35:
        pytest.skip("vLLM 0.35 cuts off the tokenizer's first token too, and ddtree follows 0.36")
    found = from_log(tmp_path, make_tokenizer(PLAIN), "/v1/completions", body)
    assert found == endpoints.completions(body)


# Anthropic's Messages

USE = {"type": "tool_use", "id": "c1", "name": "add", "input": {"y": 2, "x": "é"}}
THOUGHT = {"type": "thinking", "thinking": "Hm", "signature": "s"}
OWN_TOOLS = [
    {"input_schema": SCHEMA, "name": "add", "description": "Adds", "strict": True, "cache_control": {}},
    {"name": "now", "input_schema": {"properties": {}}, "defer_loading": True},
]


def used(content, *after):
    result = {"type": "tool_result", "tool_use_id": "c1", "content": content, "is_error": True}
    blocks = [THOUGHT, *parts("On", "", "it"), THOUGHT, USE, USE | {"id": "c2", "input": {}}]
    return {"messages": [user("Add"), assistant(blocks), user([*after, result])], "tools": OWN_TOOLS}


ANTHROPIC = {
    "system": HI | {"system": f"{HEADER}\nBe brief"},
    "system blocks": HI | {"system": parts(f"{HEADER}\nHidden", "A", "", "B")},
    "inline system": {"system": "A", "messages": [user("a"), said("system", parts("B", "C")), user("b")]},
    "parts": {"messages": [user(parts("a", "", "b"))]},
    "result": used("3"),
    "no result": used(None),
    "result in parts": used(parts("1", "", "2"), *parts("Go on")),
    "tool reference": used([*parts("See"), {"type": "tool_reference", "tool_name": "now"}]),
    "redacted": {"messages": [user("a"), assistant([{"type": "redacted_thinking", "data": "x"}]), user("b")]},
    "no thinking": HI | {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}},
    "thinking": HI | {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}},
    "arguments": HI | {"thinking": {"type": "disabled"}, "chat_template_kwargs": {"enable_thinking": True}},
}

# OpenAI's Responses

CALL = {"type": "function_call", "call_id": "c1", "name": "add", "arguments": '{"y": 2, "x": "é"}'}
OUTPUT = {"type": "function_call_output", "call_id": "c1", "output": "3"}
REASONING = {
    "type": "reasoning",
    "id": "r",
    "summary": [],
    "content": [{"type": "reasoning_text", "text": "Hm"}],
}
SUMMARY = {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "In short"}]}
WRITTEN = assistant([{"type": "output_text", "text": text, "annotations": []} for text in ("On", "it")])
WRITTEN |= {"type": "message", "id": "m", "status": "completed"}
FLAT_TOOL = {"type": "function", "parameters": SCHEMA, "name": "add", "strict": False}
GRAMMAR = {"type": "grammar", "syntax": "regex", "definition": "a+"}
CUSTOM_CALL = {"type": "custom_tool_call", "call_id": "c1", "name": "patch", "input": "aé"}
RESPONSES = {
    "text": {"input": "Hi", "instructions": "Be brief", "truncation": "auto"},
    "developer": {
        "instructions": "A",
        "input": [said("developer", "B"), user([{"type": "input_text", "text": "a"}])],
    },
    "calls": {"input": [user("Add"), REASONING, WRITTEN, CALL, CALL, OUTPUT, OUTPUT], "tools": [FLAT_TOOL]},
    "steps": {
        "input": [user("Add"), CALL, SUMMARY, OUTPUT, REASONING, REASONING, assistant("3"), user("So")]
    },
    "result in parts": {
        "input": [user("a"), CALL, OUTPUT | {"output": [{"type": "input_text", "text": "3"}]}]
    },
    "custom": {"input": [user("Fix"), CUSTOM_CALL, OUTPUT | {"type": "custom_tool_call_output"}]},
    "namespace": {
        "input": [user("Add"), CALL | {"namespace": "math"}, OUTPUT],
        "tools": [{"type": "namespace", "name": "math", "description": "D", "tools": [FLAT_TOOL]}],
    },
    "hosted tool": {"input": "Hi", "tools": [{"type": "web_search"}, FLAT_TOOL]},
    "no effort": {"input": "Hi", "reasoning": {"effort": "none"}},
    "effort": {"input": "Hi", "reasoning": {"effort": "low"}},
    "continued": {"input": [user("Hi"), WRITTEN | {"status": "incomplete"}]},
}
if not IS_0_35:  # vLLM 0.35 words a custom tool otherwise, and ddtree follows 0.36.
    RESPONSES["custom"]["tools"] = [{"type": "custom", "name": "patch", "description": "Edits"}]
    RESPONSES["grammar"] = {"input": "Hi", "tools": [{"type": "custom", "name": "run", "format": GRAMMAR}]}
# This one thinks whatever the effort.
ALWAYS_THINKS = "{{ 'low' if reasoning_effort == 'low' else 'max' }}" + PLAIN
SOME_TEMPLATES = {name: TEMPLATES[name] for name in ("agent", "echo", "loop")} | {"thinks": ALWAYS_THINKS}


@pytest.mark.parametrize("template", SOME_TEMPLATES.values(), ids=SOME_TEMPLATES)
@pytest.mark.parametrize(
    ("api", "bodies"), [("messages", ANTHROPIC), ("responses", RESPONSES)], ids=["a", "r"]
)
def test_logs_get_the_tokens_of_the_other_two_apis(endpoints, tmp_path, api, bodies, template):
    tokenizer = make_tokenizer(template)
    for name, body in bodies.items():
        body = (
            body | {"model": "m"} | ({"max_tokens": 9, "stop_sequences": ["x"]} if api == "messages" else {})
        )
        expected = getattr(endpoints, api)(template, copy.deepcopy(body))
        for url in (f"/v1/{api}", None):  # A log need not name the endpoint.
            (ids,) = from_log(tmp_path, tokenizer, url, body)
            assert tokenizer.decode(ids) == tokenizer.decode(expected) and ids == expected, name


@pytest.mark.parametrize("ends_in_stop_token", [False, True])
def test_an_outputs_text_is_that_of_vllms_detokenizer(ends_in_stop_token):
    from vllm.v1.engine.detokenizer import FastIncrementalDetokenizer

    tokenizer = byte_fallback_tokenizer()
    request = SimpleNamespace(request_id="", prompt_token_ids=[0], sampling_params=vllm.SamplingParams())
    for tokens in itertools.product(range(len(tokenizer)), repeat=3):
        theirs = FastIncrementalDetokenizer(tokenizer, request)
        theirs.update(list(tokens), ends_in_stop_token)
        assert output_text(tokenizer, [0], tokens[: 3 - ends_in_stop_token]) == theirs.output_text, tokens
