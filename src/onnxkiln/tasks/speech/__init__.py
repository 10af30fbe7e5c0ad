"""`Transcriber`: from a recording to timed text, with Whisper."""
