"""Tools reach the chat template, and calls come back parsed."""

import json

import pytest

from onnxkiln import Generator, InputError
from onnxkiln.tasks.folder import ModelFolder
from onnxkiln.tasks.generation.chat import ChatTemplate
from onnxkiln.tasks.generation.tools import ToolCall
from onnxkiln.tasks.tokenizer import Tokenizer
from tests.support.chats import ECHO_TEMPLATE, TOOL_TEMPLATE, chat_folder, echo_folder
from tests.support.decoders import END, START, export_folder

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
TOOLS = [WEATHER, {"name": "time"}]
OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'
LLAMA_OSLO = OSLO.replace("arguments", "parameters")
CALLED = [("weather", {"city": "Oslo"})]


def asked(generator, content, **options):
    answer = generator.generate([{"role": "user", "content": content}], 300, **options)
    text = "".join(token.text for token in answer)
    assert answer.finish_reason == ("tool_calls" if answer.tool_calls else "stop")
    return text, [(call.name, call.arguments) for call in answer.tool_calls]


def echoing(folder, template=ECHO_TEMPLATE, **options):
    return Generator(
        echo_folder(folder, {"chat_template.jinja": template}, **options), target="ort"
    )


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    with echoing(tmp_path_factory.mktemp("echo")) as generator:
        yield generator


@pytest.mark.parametrize(
    ("said", "text", "calls"),
    [
        (f"<tool_call>\n{OSLO}\n</tool_call>", "", CALLED),
        (f"Let me see.<tool_call>{OSLO}</tool_call>\n<tool_call>{OSLO}", "Let me see.", CALLED * 2),
        (
            '<tool_call>{"name": "time", "arguments": {"a": "</tool_call>é"}}</tool_call>Done',
            "Done",
            [("time", {"a": "</tool_call>é"})],
        ),
        (f" {LLAMA_OSLO}", "", CALLED),
        (f'<|python_tag|>{LLAMA_OSLO}; {{"name": "time"}}', "", [*CALLED, ("time", {})]),
        *(
            (text, text, [])
            for text in (
                "a <tool b <tool_",
                '<tool_call>{"name": "weather", "argu</tool_call>',
                '<tool_call>{"name": "unknown"}</tool_call>',
                '<tool_call>{"name": "time", "arguments": {"a": NaN}}</tool_call>',
                '{"name": "Ada"}',
                f"Write {LLAMA_OSLO}",
            )
        ),
    ],
)
def test_calls_are_taken_out_of_the_text_and_nothing_else_is(echo, said, text, calls):
    assert asked(echo, said, tools=TOOLS) == (text, calls)


def test_without_tools_or_with_the_choice_none_a_call_stays_text(echo):
    assert asked(echo, OSLO) == asked(echo, OSLO, tools=TOOLS, tool_choice="none") == (OSLO, [])


def test_a_tag_may_be_a_special_token(tmp_path):
    with echoing(tmp_path, "ok<tool_call>" + ECHO_TEMPLATE, turn="<tool_call>") as generator:
        for tools in (TOOLS, [{**WEATHER["function"], "strict": True}]):
            assert asked(generator, f"\n{OSLO}\n</tool_call>", tools=tools) == ("ok", CALLED)


def test_a_strict_tool_is_enforced_once_its_call_begins(echo):
    strict = [{**WEATHER["function"], "strict": True}]
    assert asked(echo, "No call <here>.", tools=strict) == ("No call <here>.", [])
    wrong = f"So.<tool_call>\n{OSLO.replace('Oslo', 'Ohio')}\n</tool_call>"
    assert asked(echo, wrong, tools=strict) == ("So.", CALLED)


def test_a_llama_template_gets_its_own_form_enforced(tmp_path):
    with echoing(tmp_path, "{# ipython #}" + ECHO_TEMPLATE) as generator:
        answer = generator.generate(
            [{"role": "user", "content": "no"}], tools=TOOLS, tool_choice="time"
        )
        assert bytes(token.id for token in answer).endswith(b'{"name": "time", "parameters": {}}')
        strict = [{**WEATHER["function"], "strict": True}]
        assert asked(generator, LLAMA_OSLO.replace("Oslo", "Ohio"), tools=strict) == ("", CALLED)
        assert asked(generator, "Just {text}", tools=strict) == ("Just {text}", [])


def test_a_required_tool_is_enforced_by_its_schema(tmp_path):
    with Generator(chat_folder(tmp_path), target="native") as generator:
        options = {"tools": TOOLS, "temperature": 50.0}
        found = [
            asked(generator, "hi", tool_choice="required", seed=n, **options) for n in range(12)
        ]
        assert {json.dumps(each) for each in found} == {
            json.dumps(("", [call]))
            for call in (("time", {}), *(("weather", {"city": city}) for city in ("Oslo", "Lima")))
        }
        named = {"type": "function", "function": {"name": "time"}}
        assert asked(generator, "hi", tool_choice=named, **options) == ("", [("time", {})])


def rendered(folder, source, *arguments):
    folder = ModelFolder(export_folder(folder, {"chat_template.jinja": source}))
    tokens = ChatTemplate(folder, Tokenizer(folder)).encode(*arguments)
    return b"".join({START: b"[", END: b"]"}.get(n) or bytes([n]) for n in tokens).decode()


CALL = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}


@pytest.mark.parametrize("call", [CALL, ToolCall("1", "weather", {"city": "Oslo"})])
def test_a_template_gets_the_tools_and_earlier_calls(call, tmp_path):
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": [{"type": "text", "text": "sun<end>"}], "tool_call_id": "1"},
    ]
    tools = [{"function": {"name": "a<start>"}}]
    assert rendered(tmp_path, TOOL_TEMPLATE, messages, tools) == (
        f"[tools\na<start>][assistant\n<tool_call>{OSLO}</tool_call>][tool\nsun<end>][assistant\n"
    )


def test_a_template_that_knows_no_tools_gets_them_in_the_messages(tmp_path):
    source = "{% for m in messages %}<start>{{ m.role + ': ' + m.content }}<end>{% endfor %}"
    text = rendered(tmp_path, source, [{"role": "assistant", "tool_calls": [CALL]}], [WEATHER])
    assert text.startswith("[system: ") and json.dumps(WEATHER) in text
    assert text.endswith(f"][assistant: <tool_call>\n{OSLO}\n</tool_call>]")
    with pytest.raises(InputError, match="takes only text"):
        rendered(tmp_path, source, [{"role": "user", "content": [{"type": "image"}]}])
    with pytest.raises(InputError, match="cannot take these messages"):
        rendered(tmp_path, source, [{"role": "user", "content": 3}])


def test_options_reach_the_template_as_text(tmp_path):
    hello, source = [{"role": "user", "content": "a"}], "{{ mood }} {{ add_generation_prompt }}"
    options = {"mood": "<end>", "add_generation_prompt": False}
    assert rendered(tmp_path, source, hello, None, options) == "<end> False"
    with pytest.raises(InputError, match='cannot set "messages"'):
        rendered(tmp_path, source, hello, None, {"messages": []})
