"""Whole pages on web exports, in Chromium: transformers.js by an alias, and the example."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import onnxkiln
from examples.browser import serve
from tests.support.browsers import PACKAGES, chromium, node, serving
from tests.support.models import build, minilm_path, ort_answer

pytestmark = pytest.mark.system

TEXTS = ["A kiln hardens clay.", "Short"]
# The class of an image is its strongest colour.
COLOURS = build(
    """(float[N,3,H,W] pixel_values) => (float[N,3] logits) {
        logits = ReduceMean<axes = [2, 3], keepdims = 0>(pixel_values)
    }"""
)
PIPELINES = """
import { env, pipeline, RawImage } from "@huggingface/transformers";
Object.assign(env, { allowLocalModels: true, allowRemoteModels: false });
window.embed = async (texts) => {
    const extractor = await pipeline("feature-extraction", "minilm");
    const vectors = await extractor(texts, { pooling: "mean", normalize: true });
    return [vectors.tolist(), extractor.model.sessions.model.build];
};
window.classify = async (pixel) => {
    const classifier = await pipeline("image-classification", "colours");
    const image = new RawImage(new Uint8ClampedArray(Array(16).fill(pixel).flat()), 4, 4, 3);
    return [await classifier(image, { top_k: 2 }), classifier.model.sessions.model.build];
};
"""


@pytest.fixture(scope="module")
def minilm_folder(tmp_path_factory):
    serve.make_model(folder := tmp_path_factory.mktemp("minilm"))
    return folder


@pytest.fixture
def page():
    with chromium() as browser:
        page = browser.new_page()
        page.set_default_timeout(500_000)
        yield page


def embedding(text):
    tokenizer = Tokenizer.from_file(hf_hub_download(serve.REPOSITORY, "tokenizer.json"))
    tokenizer.padding = tokenizer.truncation = None
    ids = np.array([tokenizer.compile().encode(text).ids])
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    mean = ort_answer(minilm_path(), inputs)["last_hidden_state"][0].mean(axis=0)
    return mean / np.linalg.norm(mean)


def test_feature_extraction_by_an_import_map_never_loads_onnxruntime(minilm_folder, page):
    package = "/node_modules/@huggingface/transformers"
    imports = {
        "@huggingface/transformers": f"{package}/dist/transformers.web.js",
        "onnxruntime-common": "/node_modules/onnxruntime-common/dist/esm/index.js",
        "onnxruntime-web/webgpu": "/models/minilm/minilm.mjs",
    }
    with serving({"/models/minilm/": minilm_folder}) as site:
        site.files |= {
            "/index.html": f'<script type="importmap">{json.dumps({"imports": imports})}</script>'
            f'<script type="module">{PIPELINES}</script>'.encode(),
            "/models/minilm/config.json": b'{"model_type": "bert"}',
            "/models/minilm/onnx/model_quantized.onnx": (
                minilm_folder / "minilm.onnx"
            ).read_bytes(),
        }
        page.goto(f"{site.address}/index.html")
        vectors, used = page.evaluate("(texts) => embed(texts)", TEXTS)
    np.testing.assert_allclose(vectors, [*map(embedding, TEXTS)], atol=1e-5)
    assert used == "minilm.relaxed-simd.wasm"
    assert site.requested.count("/models/minilm/minilm.weights") == 1
    assert not [
        path for path in site.requested if "onnxruntime-web" in path or "model.onnx" in path
    ]


def test_image_classification_through_vite_leaves_other_graphs_to_onnxruntime(page, tmp_path):
    """transformers.js finds the best classes with a small graph of its own."""
    onnxkiln.export(COLOURS, tmp_path / "export", "colours", "web", cpu="simd128")
    (models := tmp_path / "public/models/colours/onnx").mkdir(parents=True)
    shutil.copy(tmp_path / "export/colours.onnx", models / "model_quantized.onnx")
    labels = dict(enumerate(["red", "green", "blue"]))
    images = {
        "image_processor_type": "ViTImageProcessor",
        "do_rescale": True,
        "rescale_factor": 0.01,
    }
    alias = {"onnxruntime-web/webgpu": str(tmp_path / "export/colours.alias.mjs")}
    files = {
        "public/models/colours/config.json": json.dumps({"model_type": "vit", "id2label": labels}),
        "public/models/colours/preprocessor_config.json": json.dumps(images),
        "index.html": '<script type="module" src="/main.js"></script>',
        "main.js": PIPELINES,
        "vite.config.mjs": f"export default {json.dumps({'resolve': {'alias': alias}})}",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "node_modules").symlink_to(PACKAGES)
    node(PACKAGES / "vite/bin/vite.js", "build", "--configLoader", "native", cwd=tmp_path)
    with serving({"/": tmp_path / "dist"}) as site:
        page.goto(f"{site.address}/index.html")
        best, used = page.evaluate("classify([0, 200, 100])")
    shares = np.exp([2, 1, 0]) / np.exp([2, 1, 0]).sum()
    assert [each["label"] for each in best] == ["green", "blue"] and used == "colours.simd128.wasm"
    np.testing.assert_allclose([each["score"] for each in best], shares[:2], atol=1e-5)


def test_the_example_finds_the_same_passages_in_both_engines(minilm_folder, page):
    typed = '<img src=x onerror="document.title=1"> why does dough get bigger'
    with serving({"/model/": minilm_folder, "/": serve.HERE}, isolated=True) as site:
        page.goto(f"{site.address}/index.html?passages=4")
        page.wait_for_selector("body.finished")
        page.fill("input", typed)
        page.wait_for_function("document.querySelector('#status').textContent.includes('dough')")
    ours, theirs = (
        column.locator("li").all_inner_texts() for column in page.locator("section").all()
    )
    assert "Bread rises" in ours[0]
    assert [text.split(None, 1)[1] for text in ours] == [text.split(None, 1)[1] for text in theirs]
    assert typed in page.inner_text("#status") and page.locator("img").count() == 0
