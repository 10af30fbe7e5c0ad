"""Transcribe a recording with Whisper.

pip install ".[audio]"
espeak-ng -w speech.wav "The quick brown fox jumps over the lazy dog."
python examples/transcribe.py whisper-tiny speech.wav

docs/folders.md says how to make the folder whisper-tiny.
"""

import sys

import onnxkiln

folder, recording = sys.argv[1:] if len(sys.argv) == 3 else sys.exit(__doc__)
with onnxkiln.Transcriber(folder) as transcriber:
    for segment in transcriber.transcribe(recording):
        print(segment.text, end="", flush=True)
print()
