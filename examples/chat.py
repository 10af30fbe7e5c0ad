"""A chat in the terminal. End it with Ctrl-D.

pip install ".[generate]"
python examples/chat.py smollm2

docs/folders.md says how to make the folder smollm2.
"""

import sys

import onnxkiln


def main(model: str) -> None:
    messages = []
    with onnxkiln.Generator(model, precision="int8") as generator:
        while True:
            try:
                messages.append({"role": "user", "content": input("> ")})
            except EOFError:
                return
            answer = ""
            for token in reply(generator, messages):
                print(token.text, end="", flush=True)
                answer += token.text
            print()
            messages.append({"role": "assistant", "content": answer})


def reply(generator: onnxkiln.Generator, messages: list[dict[str, str]]):
    """Forget the oldest turns for as long as the chat does not fit the model's context."""
    while True:
        try:
            return generator.generate(messages, temperature=0.4, top_p=0.9)
        except onnxkiln.InputError:
            if len(messages) == 1:
                raise
            del messages[:2]


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__))
