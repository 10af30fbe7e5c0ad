"""Runs `onnxkiln exec`, and reads the table that it prints."""

import os
import re
import subprocess
import sys


def execute(folder, *arguments, **environment):
    command = [sys.executable, "-m", "onnxkiln", "exec", *map(str, arguments)]
    return subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )


def table_of(result):
    """Each row's model, target, number of runs and remark."""
    _, heading, table = result.stderr.rpartition("onnxkiln:\n")
    assert heading, result.stderr
    row = r"^  (.+?) +(native|ort) +([\d,]+) +[\d.,]+ m?s *(.*)$"
    return [
        (model, target, int(runs.replace(",", "")), remark)
        for model, target, runs, remark in re.findall(row, table, re.MULTILINE)
    ]
