"""`Transcriber`: moves Whisper's window along a recording, to where its last segment ended."""

import contextlib
from collections.abc import Callable, Iterator
from collections.abc import Generator as Coroutine
from numbers import Real
from typing import Any, NamedTuple, Self

from onnxkiln.base.errors import InputError, KilnError, ModelError
from onnxkiln.base.report import Report
from onnxkiln.base.runner import Event, Watch, start_watch
from onnxkiln.tasks.folder import FolderSource, ModelFolder
from onnxkiln.tasks.generation.generator import Generator, encode, encoder_inputs
from onnxkiln.tasks.purpose import Purpose
from onnxkiln.tasks.settings import integer
from onnxkiln.tasks.speech.audio import RATE, Audio, Recording
from onnxkiln.tasks.speech.decoding import NO_SPEECH, Decoded, Window, WindowDecoder
from onnxkiln.tasks.speech.spectrogram import FRAME, HOP, is_steady, log_mel, mel_filters
from onnxkiln.tasks.speech.timestamps import STEPS_A_SECOND, Span, split
from onnxkiln.tasks.speech.transcript import Segment, Transcript

_STEP = RATE // STEPS_A_SECOND  # In samples.
_SHORTEST = RATE // 10  # Less holds no word.
# A text that took a higher temperature is probably wrong, and would mislead the next window.
_HIGHEST_TRUSTED_TEMPERATURE = 0.5


class _Call(NamedTuple):
    recording: Recording
    language: int | None
    task: list[int]
    prompt: list[int]
    watch: Watch

    def is_set(self) -> bool:
        """As an Event for the Generator. It raises Cancelled itself, with the right cause."""
        self.watch(0.0)
        return False


class Transcriber:
    """Turns speech into text with Whisper. Safe from many threads.

    Args:
        model: An export folder, `owner/repo` on the hub, or one .onnx or .kiln file in either.
        load_options: The options of `load`.
    """

    def __init__(self, model: FolderSource, **load_options: Any) -> None:
        folder = ModelFolder.of(model, load_options)
        if not folder.models().encoder or folder.purpose is not Purpose.TRANSCRIBE:
            raise ModelError(f"{folder.label} is not an export of Whisper, with its encoder")
        read = folder.settings_in("preprocessor_config.json").read
        for key, value in {"sampling_rate": RATE, "n_fft": FRAME, "hop_length": HOP}.items():
            if read(key, integer, value) != value:
                raise ModelError(f"{key} of {folder.label} is not Whisper's {value}")
        with contextlib.ExitStack() as opened:
            self._generator = opened.enter_context(Generator(folder, **load_options))
            self._decoder = WindowDecoder(self._generator, folder)
            self._features = encoder_inputs(self._generator)[0]
            usual = read("feature_size", integer, 80), read("nb_max_frames", integer, 3000)
            sizes = zip((self._features.shape or usual)[-2:], usual, strict=False)
            bands, self._frames = (size if isinstance(size, int) else n for size, n in sizes)
            self._filters = mel_filters(bands)
            opened.pop_all()
        self._closed = False

    @property
    def target(self) -> str:
        """What runs the decoder: "native", "ort" or "webgpu"."""
        return self._generator.target

    @property
    def report(self) -> Report:
        """The decoder's report: the rewrites made and declined, the check, and any fallback."""
        return self._generator.report

    def transcribe(
        self,
        audio: Audio,
        language: str | None = None,
        task: str | None = None,
        prompt: str | None = None,
        *,
        max_seconds: float | None = None,
        progress: Callable[[float], object] | None = None,
        cancel: Event | None = None,
        timeout: float | None = None,
    ) -> Transcript:
        """Check the arguments, and return an iterator of segments with `start`, `end` and `text`.

        Args:
            audio: A path, a binary file or its bytes, or samples at 16 kHz.
            language: A code or an English name, such as "de". By default it is detected.
            task: "transcribe", or "translate" for English text.
            prompt: Text that came before, such as names in the spelling that you want.
            max_seconds: Raise InputError at once for a recording that is longer.
            progress: Called with the share of the recording that is done, which ends at 1.0.
            cancel: An Event. Once it is set, the iterator raises Cancelled.
            timeout: Seconds from this call, after which the iterator raises Cancelled.
        """
        if self._closed:
            raise KilnError("the transcriber is closed")
        if not isinstance(prompt, str | None):
            raise InputError(f"the prompt must be a string, not {prompt!r:.60}")
        if max_seconds is not None and not (isinstance(max_seconds, Real) and max_seconds > 0):
            raise InputError(f"max_seconds must be a number above 0, not {max_seconds!r:.60}")
        decoder, watch = self._decoder, start_watch("transcribing", timeout, cancel, progress)
        spoken, tasks = decoder.language_token(language), [*decoder.task_tokens(task)]
        before = decoder.encode_text(prompt or "")
        call = _Call(Recording(audio, max_seconds), spoken, tasks, before, watch)

        def segments(transcript: Transcript) -> Coroutine[Segment, None, None]:
            with contextlib.closing(call.recording):
                yield from self._segments(call, transcript)
            if progress is not None:
                progress(1.0)

        return Transcript(call.recording, decoder.code_of(spoken), segments)

    def close(self) -> None:
        """Let go of the models. Iterators that have not ended raise at their next step."""
        self._closed = True
        self._generator.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _segments(self, call: _Call, transcript: Transcript) -> Iterator[Segment]:
        decoder, language, before, position = self._decoder, call.language, call.prompt, 0
        while len(samples := call.recording.window(position, self._frames * HOP)) >= _SHORTEST:
            call.watch(position / RATE / (call.recording.duration or float("inf")))
            levels = log_mel(samples, self._filters, self._frames)
            decoded = None
            # Whisper invents words for silence, and is sure of them. So the audio has a say too.
            is_doubtful = is_steady(levels[:, : len(samples) // HOP])
            if samples.any():
                features = {self._features.name: levels[None].astype(self._features.dtype)}
                window, heard = (
                    Window(encode(self._generator, features, lambda _: call.watch(0.0)), call),
                    language,
                )
                is_silent = False
                if is_doubtful or transcript.language is None:
                    likeliest, no_speech = decoder.listen(window)
                    heard, is_silent = language or likeliest, is_doubtful and no_speech > NO_SPEECH
                if not is_silent:
                    decoded = decoder.decode(window, [*filter(None, [heard]), *call.task], before)
            if decoded is None:
                position += len(samples)
                continue
            language, transcript.language = heard, decoder.code_of(heard)
            spans, done = split(decoded.tokens, decoder.zero, -(-len(samples) // _STEP))
            for span in spans:
                if segment := self._segment(span, decoded, position, len(samples)):
                    before = [*before[-1000:], *span.tokens]
                    yield segment
            if decoded.temperature > _HIGHEST_TRUSTED_TEMPERATURE:
                before = []
            position += min(done * _STEP, len(samples)) or len(samples)

    def _segment(self, span: Span, decoded: Decoded, position: int, length: int) -> Segment | None:
        """None for one without text, or one that lies in the silence after the recording's end."""
        start, end = ((position + min(step * _STEP, length)) / RATE for step in span[:2])
        text = self._decoder.text_of(span.tokens)
        if start >= end or not text.strip():
            return None
        return Segment(
            round(start, 3), round(end, 3), text, tuple(span.tokens), position // HOP, *decoded[1:]
        )
