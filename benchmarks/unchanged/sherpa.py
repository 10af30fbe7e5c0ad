"""sherpa-onnx finds the speech in a recording. Arguments: Silero's model, and how many runs."""

import json
import subprocess
import sys
import time

import numpy as np
import sherpa_onnx

RATE, WINDOW = 16000, 512


def spoken(text):
    wave = subprocess.check_output(["espeak-ng", "--stdout", text])
    samples = np.frombuffer(wave, np.int16, offset=44) / 32768
    return np.interp(np.arange(0, len(samples), 22050 / RATE), np.arange(len(samples)), samples)


def segments_of(detector, audio):
    detector.reset()
    for start in range(0, len(audio), WINDOW):
        detector.accept_waveform(audio[start : start + WINDOW])
    found = []
    while not detector.empty():
        found.append([detector.front.start, len(detector.front.samples)])
        detector.pop()
    return found


pause = np.zeros(RATE)
parts = [pause, spoken("The quick brown fox."), pause, spoken("It jumps over the dog."), pause]
audio, times = np.concatenate(parts).astype(np.float32), []
config = sherpa_onnx.VadModelConfig()
config.silero_vad.model, config.sample_rate = sys.argv[1], RATE
start = time.perf_counter()
detector = sherpa_onnx.VoiceActivityDetector(config)
opening = time.perf_counter() - start
for _ in range(int(sys.argv[2])):
    start = time.perf_counter()
    found = segments_of(detector, audio)
    times.append(time.perf_counter() - start)
print(json.dumps({"opening": opening, "times": times, "values": found, "facts": len(found)}))
