"""Runs a peer that has an environment of its own: `python peer_process.py NAME ARGUMENT...`.

The arguments are JSON. A peer of generation answers each line of its standard input with the
seconds of one run.
"""

import json
import os
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def genai(threads, folder, prompt, count):
    import onnxruntime_genai as og

    config = og.Config(folder)
    options = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    model = og.Model(config)
    parameters = og.GeneratorParams(model)
    length = len(prompt) + count + 1
    parameters.set_search_options(max_length=length, min_length=length, do_sample=False)
    for _ in sys.stdin:
        generator = og.Generator(model, parameters)
        start = time.perf_counter()
        generator.append_tokens(prompt)
        generator.generate_next_token()
        first = time.perf_counter()
        for _ in range(count):
            generator.generate_next_token()
        print(json.dumps([first - start, (time.perf_counter() - first) / count]), flush=True)
        del generator


def ctranslate2(threads, folder, precision, features, prompt, count):
    import ctranslate2 as ct2

    model = ct2.models.Whisper(folder, compute_type=precision, intra_threads=threads)
    mel = ct2.StorageView.from_array(array := np.load(features))
    for _ in sys.stdin:
        start = time.perf_counter()
        # It generates half of max_length at most. The end token is suppressed, so it always does.
        (result,) = model.generate(
            mel, [prompt], beam_size=1, max_length=2 * count, suppress_tokens=[50257]
        )
        seconds = time.perf_counter() - start
        assert len(result.sequences_ids[0]) == count, (len(result.sequences_ids[0]), array.shape)
        print(json.dumps([seconds, 0]), flush=True)


def embedding(library, threads, name, folder, path):
    """Save the vectors beside the texts. Unlike sentence-transformers, fastembed does not sort."""
    texts = json.loads(Path(path).read_text())
    if library.endswith("sorted"):
        texts.sort(key=len)
    if library.startswith("fastembed"):
        from fastembed import TextEmbedding

        model = TextEmbedding(name, folder, threads, specific_model_path=_flat(Path(folder), path))
        embed = lambda some, size: np.stack([*model.embed(some, batch_size=size)])  # noqa: E731
    else:
        import torch
        from sentence_transformers import SentenceTransformer

        torch.set_num_threads(threads)
        model = SentenceTransformer(name, device="cpu")
        embed = lambda some, size: model.encode(some, batch_size=size)  # noqa: E731
    best = min((64, 32, 16, 4, 1), key=lambda n: timeit.timeit(lambda: embed(texts, n), number=1))
    for _ in sys.stdin:
        np.save(Path(path).with_name(f"{library}.npy"), embed(texts, best))
        print(json.dumps([0, 0]), flush=True)


def _flat(folder, beside):
    """fastembed wants the model beside its tokenizer."""
    flat = Path(tempfile.mkdtemp(dir=Path(beside).parent))
    for file in (*folder.glob("*.json"), folder / "onnx/model.onnx"):
        (flat / file.name).symlink_to(file)
    return str(flat)


def faster_whisper(threads, folder, path):
    """Save the text beside the recording."""
    from faster_whisper import WhisperModel

    model = WhisperModel(folder, compute_type="float32", cpu_threads=threads)
    for _ in sys.stdin:
        segments, _ = model.transcribe(path, beam_size=1, best_of=1)
        Path(path).with_suffix(".txt").write_text("".join(s.text for s in segments), "utf-8")
        print(json.dumps([0, 0]), flush=True)


def gguf(path):
    """Write SmolLM2's shapes with random weights, and no tokenizer."""
    from gguf import GGUFWriter

    width, hidden, layers, vocabulary, kv_width = 576, 1536, 30, 49152, 192
    writer, rng = GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_block_count(layers)
    writer.add_head_count(9)
    writer.add_head_count_kv(3)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("none")
    layer = {
        "attn_norm": (width,),
        "attn_q": (width, width),
        "attn_k": (kv_width, width),
        "attn_v": (kv_width, width),
        "attn_output": (width, width),
        "ffn_norm": (width,),
        "ffn_gate": (hidden, width),
        "ffn_up": (hidden, width),
        "ffn_down": (width, hidden),
    }
    shapes = {"token_embd": (vocabulary, width), "output_norm": (width,)}
    shapes |= {f"blk.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    for name, shape in shapes.items():
        values = rng.standard_normal(shape, np.float32) / 50 + (len(shape) == 1)
        writer.add_tensor(f"{name}.weight", values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def lleaves(threads, folder, shape):
    """Print the median seconds of predicting, once."""
    from lleaves import Model

    model, x = Model(f"{folder}/booster.txt"), np.random.default_rng(0).standard_normal(shape)
    model.compile(cache=f"{folder}/trees.o")
    print(np.median(timeit.repeat(lambda: model.predict(x, n_jobs=threads), number=1, repeat=200)))


if __name__ == "__main__":
    name, *arguments = map(json.loads, sys.argv[1:])
    peers = {"genai": genai, "ctranslate2": ctranslate2, "gguf": gguf, "lleaves": lleaves}
    peers |= {"embedding": embedding, "faster_whisper": faster_whisper}
    peers[name](*arguments)
