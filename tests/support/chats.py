"""Folders of tiny chat models, whose templates take tools."""

import numpy as np

from tests.support import decoders
from tests.support.models import build

TURN, MARK = 258, 259
# Says its prompt again from the start. The prompt ends with <mark>.
ECHO = """(int64[1,N] input_ids) => (float[1,1,260] logits) {
    is_mark = Equal(input_ids, mark)
    marks = Cast <to = 7> (is_mark)
    at = ArgMax <axis = 1, keepdims = 0> (marks)
    count = Shape <start = 1> (input_ids)
    since = Sub(count, at)
    place = Sub(since, one)
    token = Gather <axis = 1> (input_ids, place)
    logits = Gather(eye, token)
}"""

# Writes tools and calls as Hermes and Qwen do.
TOOL_TEMPLATE = (
    "{% if tools %}<start>tools\n{{ tools | map(attribute='function.name') | join(' ') }}<end>"
    "{% endif %}{% for message in messages %}<start>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}<end>{% endfor %}{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
# With the model that echoes, the answer is the last message.
ECHO_TEMPLATE = "{{ messages[-1].content }}<end>{{ tools | length if tools else '' }}<mark>"


def chat_folder(folder, files=None):
    """A decoder with random weights and a past. A token's id is its byte."""
    usual = {"model.onnx": decoders.decoder(), "chat_template.jinja": TOOL_TEMPLATE}
    return decoders.export_folder(folder, usual | (files or {}))


def echo_folder(folder, files=None, turn="<turn>"):
    """A model that says its prompt again. `turn` is the text of one more special token."""
    tokenizer = decoders.byte_tokenizer()
    added = tokenizer["added_tokens"]
    added += [added[0] | {"id": n, "content": text} for n, text in ((TURN, turn), (MARK, "<mark>"))]
    model = build(ECHO, {"mark": MARK, "one": [1], "eye": np.eye(260, dtype=np.float32)})
    usual = {"model.onnx": model, "tokenizer.json": tokenizer}
    return decoders.export_folder(folder, usual | (files or {}))
