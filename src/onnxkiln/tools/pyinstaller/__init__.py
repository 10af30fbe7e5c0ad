"""What PyInstaller needs to freeze a program that uses us. An entry point leads it here."""

from pathlib import Path


def hook_folders() -> list[str]:
    return [str(Path(__file__).parent)]
