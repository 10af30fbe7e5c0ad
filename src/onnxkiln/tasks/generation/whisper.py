"""How a text of Whisper's opens: with its start, a language, a task and "no timestamps"."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from onnxkiln.tasks.folder import ModelFolder
from onnxkiln.tasks.generation.rules import Opening, opening
from onnxkiln.tasks.purpose import Purpose
from onnxkiln.tasks.settings import integer

_TASKS = ("transcribe", "translate")
_ENGLISH_ONLY_VOCABULARY = 51_864  # The tokenizer of such a model names languages all the same.
_LANGUAGE_TOKEN = r"<\|[a-z]{2,3}\|>"
_LANGUAGE_NAMES = """
    afrikaans:af albanian:sq amharic:am arabic:ar armenian:hy assamese:as azerbaijani:az bashkir:ba
    basque:eu belarusian:be bengali:bn bosnian:bs breton:br bulgarian:bg burmese:my cantonese:yue
    castilian:es catalan:ca chinese:zh croatian:hr czech:cs danish:da dutch:nl english:en
    estonian:et faroese:fo finnish:fi flemish:nl french:fr galician:gl georgian:ka german:de
    greek:el gujarati:gu haitian:ht haitian_creole:ht hausa:ha hawaiian:haw hebrew:he hindi:hi
    hungarian:hu icelandic:is indonesian:id italian:it japanese:ja javanese:jw kannada:kn kazakh:kk
    khmer:km korean:ko lao:lo latin:la latvian:lv letzeburgesch:lb lingala:ln lithuanian:lt
    luxembourgish:lb macedonian:mk malagasy:mg malay:ms malayalam:ml maltese:mt mandarin:zh maori:mi
    marathi:mr moldavian:ro moldovan:ro mongolian:mn myanmar:my nepali:ne norwegian:no nynorsk:nn
    occitan:oc panjabi:pa pashto:ps persian:fa polish:pl portuguese:pt punjabi:pa pushto:ps
    romanian:ro russian:ru sanskrit:sa serbian:sr shona:sn sindhi:sd sinhala:si sinhalese:si
    slovak:sk slovenian:sl somali:so spanish:es sundanese:su swahili:sw swedish:sv tagalog:tl
    tajik:tg tamil:ta tatar:tt telugu:te thai:th tibetan:bo turkish:tr turkmen:tk ukrainian:uk
    urdu:ur uzbek:uz valencian:ca vietnamese:vi welsh:cy yiddish:yi yoruba:yo
"""


def is_whisper(folder: ModelFolder) -> bool:
    return folder.purpose is Purpose.TRANSCRIBE


class Whisper:
    """onnxruntime-genai's configs name none of these tokens, so there the tokenizer does."""

    def __init__(self, folder: ModelFolder) -> None:
        read = folder.settings.read
        self.start = read("decoder_start_token_id", integer, None)
        self.languages = read("lang_to_id", _ids, {})
        self._tasks = read("task_to_id", _ids, {})
        no_timestamps = read("no_timestamps_token_id", integer, None)
        is_multilingual = read("is_multilingual", bool, None)
        if is_multilingual is None:
            is_multilingual = read("vocab_size", integer, None) != _ENGLISH_ONLY_VOCABULARY
        if self.start is None or not (self.languages or no_timestamps):
            tokens = folder.added_tokens()
            self.start = tokens.get("<|startoftranscript|>") if self.start is None else self.start
            self.languages |= {k: v for k, v in tokens.items() if re.fullmatch(_LANGUAGE_TOKEN, k)}
            self._tasks |= {
                name: tokens[f"<|{name}|>"] for name in _TASKS if f"<|{name}|>" in tokens
            }
            no_timestamps = no_timestamps or tokens.get("<|notimestamps|>")

        language = task = None
        if is_multilingual:
            language = read("language", self.language_token, None)
            task = read("task", self.task_token, None)
        # A language or a task outranks the forced ids, which fine-tuning leaves as they were.
        forced = {} if language or task else read("forced_decoder_ids", opening, {})
        if is_multilingual and self.languages:
            if not forced:
                forced = {1: language or ()}
                if task or "transcribe" in self._tasks:
                    forced[2] = task or self.task_token("transcribe")
            # On quiet audio the likeliest token is "no speech", so only languages may compete.
            forced[1] = forced.get(1) or tuple(self.languages.values())
        if no_timestamps is not None and (no_timestamps,) not in forced.values():
            forced[max(forced, default=0) + 1] = (no_timestamps,)
        self.opening: Opening = forced
        self.no_timestamps, self.is_multilingual = no_timestamps, is_multilingual

    def language_token(self, language: object) -> Sequence[int]:
        """A language goes by its code, its English name or its token: hi, Hindi or <|hi|>."""
        [spelled] = language if isinstance(language, list) else [language]
        name = str(spelled).strip().lower().replace(" ", "_")
        codes = dict(pair.split(":") for pair in _LANGUAGE_NAMES.split())
        for token in (name, f"<|{codes.get(name, name)}|>"):
            if token in self.languages:
                return (self.languages[token],)
        raise ValueError("the model has no token for such a language")

    def task_token(self, task: object) -> Sequence[int]:
        if task not in self._tasks:
            raise ValueError(f"the model's tasks are {list(self._tasks)}")
        return (self._tasks[str(task)],)


def _ids(named: Mapping[str, Any]) -> dict[str, int]:
    return {name: integer(token) for name, token in dict(named).items()}
