"""The main job on an installed onnxkiln that has no extras. `.ci/wheel` runs this."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import onnxkiln

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"


def command(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["onnxkiln", *arguments], capture_output=True, text=True, timeout=600)


package = Path(onnxkiln.__file__).parent
assert package.is_relative_to(sys.prefix), f"{package} is not the installed copy"
assert (package / "py.typed").exists()
assert not any(map(shutil.which, ["cc", "gcc", "clang", "ld"]))

bench = command("bench", MINILM, "--shape", "input_ids=1,128", "--rounds", "1", "--json")
assert bench.returncode == 0, bench.stderr
result = json.loads(bench.stdout)
assert (result["target"], result["check"]["status"]) == ("native", "passed"), result
assert result["standings"][0]["difference"] <= 1e-4, result

for extra, arguments in {
    "serve": ["serve", "."],
    "ray": ["map", MINILM, "in.parquet", "out"],
}.items():
    refusal = command(*arguments)
    assert refusal.returncode != 0 and "Traceback" not in refusal.stderr, refusal.stderr
    assert f"[{extra}]" in refusal.stderr, refusal.stderr

print("MiniLM runs on the native engine, and missing extras say what to install.")
