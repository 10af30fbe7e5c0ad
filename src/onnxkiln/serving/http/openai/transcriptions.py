"""/v1/audio/transcriptions."""

import contextlib
from collections.abc import Iterator

from onnxkiln.serving.http.errors import HTTPError
from onnxkiln.serving.http.openai.bodies import from_form
from onnxkiln.serving.http.openai.endpoint import Call, Operation
from onnxkiln.serving.http.openai.replies import Reply, event, json_reply, text_reply
from onnxkiln.serving.http.openai.requests import TranscriptionRequest
from onnxkiln.tasks.speech.transcriber import Transcriber
from onnxkiln.tasks.speech.transcript import WRITERS, Transcript, as_dict


def _transcribe(request: TranscriptionRequest, call: Call[Transcriber]) -> Reply:
    if request.stream and request.response_format not in ("json", "text"):
        raise HTTPError('"stream" needs the response_format "json" or "text"', field="stream")
    transcript = call.task.transcribe(
        request.file,
        request.language or None,
        prompt=request.prompt,
        max_seconds=call.settings.max_audio,
        cancel=call.cancel,
    )
    if request.stream:
        return _events(transcript)
    with contextlib.closing(transcript):
        if request.response_format in ("srt", "vtt"):
            return text_reply("".join(WRITERS[request.response_format](transcript)))
        whole = as_dict(transcript)
    usage = {"type": "duration", "seconds": transcript.duration}
    match request.response_format:
        case "text":
            return text_reply(f"{whole['text']}\n")
        case "json":
            return json_reply({"text": whole["text"], "usage": usage})
        case _:
            language = transcript.language or ""  # Silence has none.
            return json_reply({"task": "transcribe", **whole, "language": language, "usage": usage})


def _events(transcript: Transcript) -> Iterator[bytes]:
    text = ""
    with contextlib.closing(transcript):
        for segment in transcript:
            delta = segment.text if text else segment.text.lstrip()
            text += delta
            yield event({"type": "transcript.text.delta", "delta": delta})
    yield event({"type": "transcript.text.done", "text": text})


TRANSCRIBE = Operation(Transcriber, from_form(TranscriptionRequest), _transcribe, most_bytes=None)
