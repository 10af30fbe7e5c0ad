"""Transcribe a recording with Whisper.

pip install ".[audio]" optimum-onnx
optimum-cli export onnx --model openai/whisper-tiny whisper
espeak-ng -w speech.wav "The quick brown fox jumps over the lazy dog."
python transcribe.py whisper speech.wav
"""

import sys

import onnxkiln

folder, recording = sys.argv[1:] if len(sys.argv) == 3 else sys.exit(__doc__)
with onnxkiln.Transcriber(folder) as transcriber:
    for segment in transcriber.transcribe(recording):
        print(segment.text, end="", flush=True)
print()
