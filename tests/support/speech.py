"""A tiny Whisper that follows a script instead of listening, and recordings to give it."""

import wave

import numpy as np

from tests.support.decoders import END, START, byte_tokenizer, export_folder
from tests.support.models import build

RATE = 16_000
_NAMES = "en de translate transcribe startoflm startofprev nospeech notimestamps"
ENGLISH, GERMAN, TRANSLATE, TRANSCRIBE, _, PREVIOUS, NO_SPEECH, NO_TIMESTAMPS = range(258, 266)
VOCABULARY = NO_TIMESTAMPS + 1 + 1501


def at(seconds):
    """The token of a timestamp."""
    return NO_TIMESTAMPS + 1 + round(seconds * 50)


H, I = b"hi"  # noqa: E741
# For each token, the logits of those that may follow it. All others are far lower.
# It hears German, and each window says "hi" from 0 to 2 s. Its translation is "i".
SCRIPT = {
    START: {GERMAN: 1, ENGLISH: 0, NO_SPEECH: 5},
    TRANSCRIBE: {at(0): 0},
    TRANSLATE: {at(0.5): 0},
    at(0): {H: 0},
    at(0.5): {I: 0},
    H: {I: 0},
    I: {at(2): 0},
    at(2): {END: 0},
}


def whisper_folder(folder, script=(), files=()):
    script = SCRIPT | dict(script)
    states, rows = np.zeros(VOCABULARY, np.int64), np.full((len(script) + 1, VOCABULARY), -40, "f")
    rows[0, END] = 0
    for state, (token, following) in enumerate(script.items(), 1):
        states[token], rows[state, list(following)] = state, list(following.values())
    encoder = """(float[B,80,3000] input_features) => (float[B,80,1] last_hidden_state) {
        last_hidden_state = ReduceMean<axes = [2]>(input_features)
    }"""
    decoder = f"""(int64[B,N] input_ids, float[B,80,1] encoder_hidden_states)
        => (float[B,N,{VOCABULARY}] logits) {{
        state = Gather(states, input_ids)
        scores = Gather(rows, state)
        level = ReduceMean<axes = [1]>(encoder_hidden_states)
        logits = Add(scores, level)
    }}"""
    tokenizer = byte_tokenizer()
    special = tokenizer["added_tokens"]
    special += [
        special[0] | {"id": token, "content": f"<|{name}|>"}
        for token, name in enumerate(_NAMES.split(), ENGLISH)
    ]
    usual = {
        "encoder_model.onnx": build(encoder),
        "decoder_model.onnx": build(decoder, {"states": states, "rows": rows}),
        "tokenizer.json": tokenizer,
        "config.json": {"model_type": "whisper", "eos_token_id": END, "max_target_positions": 448},
        "generation_config.json": {
            "decoder_start_token_id": START,
            "no_timestamps_token_id": NO_TIMESTAMPS,
            "lang_to_id": {"<|en|>": ENGLISH, "<|de|>": GERMAN},
            "task_to_id": {"transcribe": TRANSCRIBE, "translate": TRANSLATE},
        },
    }
    return export_folder(folder, usual | dict(files))


def beeps(seconds, rate=RATE):
    """A tone that swells and fades twice a second, which is not taken for silence."""
    times = np.arange(round(seconds * rate)) / rate
    return (np.sin(2 * np.pi * 440 * times) * np.sin(2 * np.pi * times) ** 4 / 2).astype(np.float32)


def write_wav(path, samples, rate=RATE):
    """`samples` has an axis of time, and perhaps one of channels."""
    with wave.open(str(path), "wb") as file:
        file.setparams((samples[0].size, 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())
    return path
