"""What a transcription gives, and the files that it can be written as."""

import html
import json
import re
from collections.abc import Callable, Generator, Iterator
from dataclasses import asdict, dataclass
from typing import Self

from onnxkiln.tasks.speech.audio import Recording


@dataclass(frozen=True)
class Segment:
    """A phrase. Times are in seconds, and the fields from `seek` on are those of its window."""

    start: float
    end: float
    text: str  # With the space before it, in languages that have one.
    tokens: tuple[int, ...] = ()
    seek: int = 0  # Where the window starts, in hundredths of a second.
    temperature: float = 0.0  # Above 0, the window was retried.
    avg_logprob: float = 0.0
    compression_ratio: float = 0.0  # High for a text that repeats itself.
    no_speech_prob: float = 0.0  # It is measured only for a doubtful window, and is 0 otherwise.


class Transcript:
    """An iterator of segments, which transcribes as it is read."""

    def __init__(
        self,
        recording: Recording,
        language: str | None,
        transcribe: Callable[[Self], Generator[Segment, None, None]],
    ) -> None:
        self._recording, self._segments = recording, transcribe(self)
        self.language = language  # Such as "en". Unless it was given, None until speech is heard.

    @property
    def duration(self) -> float | None:
        """In seconds. Before the last segment it is what the file's header says, if anything."""
        return self._recording.duration

    def close(self) -> None:
        """Stop early, and close the file."""
        self._segments.close()
        self._recording.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Segment:
        return next(self._segments)


def as_text(transcript: Transcript) -> Iterator[str]:
    return (f"{_one_line(segment.text)}\n" for segment in transcript)


def as_srt(transcript: Transcript) -> Iterator[str]:
    """SRT has no escapes, so an invisible word joiner breaks up what a player would interpret."""
    for number, segment in enumerate(transcript, 1):
        text = re.sub(r"<(?=[/\w])|\{(?=\\)|--(?=>)", "\\g<0>\u2060", _one_line(segment.text))
        yield f"{number}\n{_times(segment, ',')}\n{text}\n\n"


def as_vtt(transcript: Transcript) -> Iterator[str]:
    yield "WEBVTT\n\n"
    for segment in transcript:
        yield f"{_times(segment, '.')}\n{html.escape(_one_line(segment.text), quote=False)}\n\n"


def as_json(transcript: Transcript) -> Iterator[str]:
    yield json.dumps(as_dict(transcript), ensure_ascii=False) + "\n"


def as_dict(transcript: Transcript) -> dict[str, object]:
    """The fields are those of OpenAI's "verbose_json"."""
    segments = [{"id": number, **asdict(each)} for number, each in enumerate(transcript)]
    return {
        "language": transcript.language,
        "duration": transcript.duration,
        "text": "".join(str(each["text"]) for each in segments).strip(),
        "segments": segments,
    }


WRITERS = {"text": as_text, "srt": as_srt, "vtt": as_vtt, "json": as_json}


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _times(segment: Segment, decimal_mark: str) -> str:
    def clock(time: float) -> str:
        seconds, thousandths = divmod(round(time * 1000), 1000)
        hours, minutes = divmod(seconds // 60, 60)
        return f"{hours:02}:{minutes:02}:{seconds % 60:02}{decimal_mark}{thousandths:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
