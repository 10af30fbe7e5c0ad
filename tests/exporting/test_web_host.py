"""The JavaScript of a web export: onnxruntime-web's interface, in Node, Chromium and Firefox."""

import re
import shutil

import numpy as np
import pytest

import onnxkiln
from tests.support import decoders, padded
from tests.support.browsers import PACKAGES, chromium, in_firefox, node, serving
from tests.support.decoders import logits_of, step_inputs
from tests.support.exports import TINY, tiny_inputs
from tests.support.models import assert_close, build, ort_answer
from tests.support.scripts import call_text, decoded, in_node, in_page

pytestmark = pytest.mark.system

# These have enough rows to be shared among threads.
INPUTS = tiny_inputs(rows=300)
ENDLESS = tiny_inputs(turns=10**12)
EXPECTED = ort_answer(TINY, INPUTS)
RUN = """
    const session = await kiln.InferenceSession.create({ intraOpNumThreads: 2 });
    await new Promise((resume) => setTimeout(resume, 200));
    const answer = await session.run(data.inputs);
    const again = await session.run(data.inputs);
    await session.release();
    return { answer, again, threads: session.threads, build: session.build };
"""


def exported(model, folder, name="model", **options):
    onnxkiln.export(model, folder, name, "web", **options)
    return folder / f"{name}.mjs"


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    return exported(TINY, tmp_path_factory.mktemp("web"), "tiny")


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()


def check_run(result, threads):
    assert_close(result["answer"], EXPECTED, 1e-5)
    assert_close(result["again"], result["answer"], 0)
    assert result["threads"] == threads


@pytest.mark.parametrize("proxy", ["false", "true"])
def test_it_runs_in_node_on_threads(module, proxy):
    check_run(in_node(module, f"kiln.env.wasm.proxy = {proxy}; {RUN}", inputs=INPUTS), 2)


def test_the_relaxed_build_keeps_nan_in_chromium(page, tmp_path):
    """wasmtime would not show this: its relaxed minimum and maximum keep a NaN that V8's drop."""
    model = build(
        """(float[N] x) => (float[N] e, float[N] s, float[N] m, float[N] w, double[N] d) {
            y = Sqrt(x) z = Abs(x)
            e = Exp(y) s = Sigmoid(y) m = Max(y, z) less = Less(z, y) w = Where(less, z, y)
            a = Cast<to = 11>(y) b = Cast<to = 11>(z) d = Min(a, b)
        }"""
    )
    exported(model, tmp_path, cpu="relaxed-simd")
    body = """
        const answer = await (await kiln.InferenceSession.create()).run(data);
        return Object.values(answer).map(({ data }) => Array.from(data, Number.isNaN));
    """
    x = np.arange(-5, 6, dtype=np.float32)
    with serving({"/": tmp_path}) as site:
        page.goto(f"{site.address}/blank.html")
        assert in_page(page, "/model.mjs", body, x=x) == 5 * [(x < 0).tolist()]


def test_node_ends_although_a_session_is_not_released(module):
    body = """
        kiln.env.wasm.proxy = true;
        const session = await kiln.InferenceSession.create("tiny.onnx", { intraOpNumThreads: 2 });
        const answer = await session.run(data.inputs, ["total"]);
        return [answer, session.inputNames, session.inputMetadata[1]];
    """
    answer, names, described = in_node(module, body, inputs=INPUTS)
    assert answer == {"total": 2} and names == ["ids", "x", "length", "turns"]
    assert described == {"name": "x", "isTensor": True, "type": "float32", "shape": ["N", 4]}


@pytest.mark.parametrize("isolated", [False, True])
@pytest.mark.parametrize("setting", ["proxy = false", "proxy = true", "simd = 'fixed'"])
def test_a_page_uses_threads_where_it_is_isolated(module, page, isolated, setting):
    warnings = []
    page.on("console", lambda message: warnings.append(message.text))
    with serving({"/": module.parent}, isolated=isolated) as site:
        page.goto(f"{site.address}/blank.html")
        result = in_page(page, "/tiny.mjs", f"kiln.env.wasm.{setting}; {RUN}", inputs=INPUTS)
    check_run(result, 1 + isolated)
    assert result["build"] == (
        "tiny.simd128.wasm" if "simd" in setting else "tiny.relaxed-simd.wasm"
    )
    assert not [text for text in warnings if "thread" in text]


def test_it_runs_in_a_worker_and_from_another_origin(module, page):
    with serving({}, isolated=True) as site, serving({"/": module.parent}) as other:
        call = call_text(
            f"{other.address}/tiny.mjs", f"kiln.env.wasm.proxy = true; {RUN}", inputs=INPUTS
        )
        site.files["/worker.js"] = f"postMessage(await {call}.catch(String))".encode()
        page.goto(f"{site.address}/blank.html")
        text = page.evaluate(
            """new Promise((resolve) => {
                new Worker("/worker.js", { type: "module" }).onmessage = (e) => resolve(e.data);
            })"""
        )
    check_run(decoded(text), 2)


def test_it_runs_in_firefox(module):
    call = call_text("/tiny.mjs", RUN, inputs=INPUTS)
    script = (
        f'fetch("/result", {{ method: "POST", body: JSON.stringify(await {call}.catch(String)) }})'
    )
    with serving({"/": module.parent}, isolated=True) as site:
        site.files["/page.html"] = f'<script type="module">{script}</script>'.encode()
        check_run(decoded(in_firefox(site, "/page.html")), 2)


@pytest.mark.parametrize("proxy", ["false", "true"])
def test_timers_fire_during_a_run_and_can_cancel_it(module, page, proxy):
    body = f"""
        kiln.env.wasm.proxy = {proxy};
        const session = await kiln.InferenceSession.create();
        const options = {{}};
        setTimeout(() => (options.terminate = true), 30);
        return [
            await failure(session.run(data.endless, options)),
            await failure(session.run(data.endless, ["y"], {{ signal: AbortSignal.timeout(30) }})),
            await session.run(data.inputs),
        ];
    """
    with serving({"/": module.parent}) as site:
        page.goto(f"{site.address}/blank.html")
        first, second, answer = in_page(page, "/tiny.mjs", body, endless=ENDLESS, inputs=INPUTS)
    assert first == "AbortError: the run was cancelled" and second.startswith("TimeoutError")
    assert_close(answer, EXPECTED, 1e-5)


def test_weights_are_downloaded_once_and_again_if_the_cached_copy_is_damaged(module, page):
    body = """
        const seen = [];
        const session = await kiln.InferenceSession.create({ onProgress: (x) => seen.push(x) });
        await session.release();
        return seen.at(-1);
    """
    damage = """async () => {
        const cache = await caches.open("onnxkiln");
        const [key] = await cache.keys();
        const bytes = new Uint8Array(await (await cache.match(key)).arrayBuffer());
        bytes[1000] ^= 1;
        await cache.put(key, new Response(bytes));
    }"""
    size = module.with_suffix(".weights").stat().st_size
    with serving({"/": module.parent}) as site:
        for visit, downloads in enumerate([1, 1, 2, 2]):
            page.goto(f"{site.address}/blank.html")
            if visit == 2:
                page.evaluate(damage)
            last = in_page(page, "/tiny.mjs", body)
            assert last == {"loaded": size, "total": size, "fromCache": visit % 2 == 1}
            assert site.requested.count("/tiny.weights") == downloads


def test_a_wrong_or_missing_file_is_named(module, page):
    weights, code = (module.with_suffix(x).read_bytes() for x in (".weights", ".relaxed-simd.wasm"))

    def flipped(data, place):
        return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]

    cases = [
        ("weights", None, "cannot read .*tiny.weights: the server answered with status 404"),
        ("weights", b"<!doctype html>", "is not the weights of an export"),
        ("weights", flipped(weights, 20), "belongs to another export than tiny.mjs"),
        ("weights", flipped(weights, 5000), "is damaged: it fails its checksum"),
        ("weights", weights[:-64], f"is cut short: it has {len(weights) - 64} of"),
        ("weights", weights + b"\n", "is damaged: it is longer than"),
        ("relaxed-simd.wasm", code[:-9], "wasm is not WebAssembly that this engine can compile"),
        ("relaxed-simd.wasm", flipped(code, code.index(weights[:32]) + 20), "belongs to another"),
    ]
    with serving({"/": module.parent}) as site:
        page.goto(f"{site.address}/blank.html")
        for suffix, content, message in cases:
            site.files = {f"/tiny.{suffix}": content}
            said = in_page(page, "/tiny.mjs", "return failure(kiln.InferenceSession.create())")
            assert re.search(message, said), said


def test_wrong_arguments_are_named_and_the_session_goes_on(module):
    body = """
        const { Tensor, InferenceSession } = kiln;
        const session = await InferenceSession.create();
        const run = (changes, ...rest) =>
            failure(session.run({ ...data.inputs, ...changes }, ...rest));
        const ids = (...values) => new Tensor("int64", values);
        const count = (value) => new Tensor("int64", [value], []);
        const said = [
            await run({ x: undefined }),
            await run({ z: data.inputs.x }),
            await run({ x: [1, 2] }),
            await run({ ids: new Tensor(new Int32Array(3)) }),
            await run({ x: new Tensor("float32", [1, 2, 3], [1, 3]) }),
            await run({ ids: Object.assign(ids(1), { dims: [3] }) }),
            await run({ ids: ids(1, 2) }),
            await run({ ids: ids(1, 2, 77) }),
            await run({}, ["z"]),
            await run({}, { total: new Tensor("float32", [0]) }),
            await run({ length: count(2 ** 31) }),
            await failure(InferenceSession.create(new Uint8Array(9))),
        ];
        const total = new Tensor("float32", [0], []);
        const bias = new Tensor(new Float32Array(256));
        const answer = await session.run({ ...data.inputs, bias }, { total, y: null });
        await session.release();
        return [[...said, await run({})], answer, total];
    """
    inputs = tiny_inputs()
    said, answer, total = in_node(module, body, inputs=inputs)
    expected = [
        'input "x" is missing',
        'the model has no input "z". It has "ids"',
        'input "x" is not a Tensor',
        'input "ids" is int32, but the model takes int64',
        r'input "x" has the shape \[1, 3\], but the model takes \[N, 4\]',
        r'input "ids" has the shape \[3\], but its data has 1 elements',
        'input "x" has size 3 on axis 0, not 2',
        "is 77, outside an axis",
        'the model has no output "z"',
        r'the tensor for output "total" is float32 of shape \[1\], but',
        "RangeError: there is no memory for a run of 8,5",
        "not the model of tiny.mjs, so it needs onnxruntime-web",
        "the session is released",
    ]
    for message, pattern in zip(said, expected, strict=True):
        assert re.search(pattern, message), message
    wanted = ort_answer(TINY, inputs | {"bias": np.zeros(256, np.float32)})
    assert_close(answer, {"total": total, "y": wanted["y"]}, 1e-5)
    assert total == 2


def test_a_decoders_stream_rewinds_forks_and_survives_a_refused_step(tmp_path):
    tokens = np.random.default_rng(0).integers(0, 256, (2, 60))
    spans = {"a": (0, 5), "b": (5, 50), "c": (50, 51), "d": (7, 20)}
    steps = {name: step_inputs(tokens[:, a:b], a) for name, (a, b) in spans.items()}
    body = """
        const session = await kiln.InferenceSession.create();
        const stream = session.stream();
        const a = await stream.run(data.a);
        const b = await stream.run(data.b, { lastRows: 1 });
        const said = [await failure(stream.run(data.wrong)), await failure(stream.rewind(51))];
        const twin = await stream.fork();
        await twin.rewind(43);
        const [d, c] = await Promise.all([twin.run(data.d), stream.run(data.c)]);
        const lengths = [stream.length, twin.length];
        await Promise.all([twin.release(), stream.reset()]);
        said.push(await failure(twin.run(data.a)));
        return [{ a, b, c, d }, await stream.run(data.a), lengths, said];
    """
    module = exported(decoders.decoder(), tmp_path, cpu="simd128")
    answers, anew, lengths, said = in_node(
        module, body, wrong=step_inputs([[999], [1]], 50), **steps
    )
    logits = logits_of(tokens)
    for name, (start, stop) in (spans | {"b": (49, 50)}).items():
        assert_close(answers[name], {"logits": logits[:, start:stop]})
    assert_close(anew, answers["a"], 0)
    assert lengths == [51, 20]
    assert (
        "is 999, outside" in said[0] and "the stream holds 50" in said[1] and "released" in said[2]
    )


def test_padding_is_skipped(tmp_path):
    model = padded.encoder(head=padded.EVERY_TOKEN)
    inputs = padded.batch(*["11111", "11000", "10101", "10000"] * 9)
    body = """
        const { instantiate } = WebAssembly;
        const runs = [];
        WebAssembly.instantiate = async (...given) => {
            const { exports } = await instantiate(...given);
            const start = (...words) => (runs.push("whole"), exports.start(...words));
            return { exports: { ...exports, start } };
        };
        const session = await kiln.InferenceSession.create();
        return [await session.run(data.inputs), [...runs], await session.run(data.holed), runs];
    """
    holed = padded.batch("101", "011")
    module = exported(model, tmp_path, cpu="simd128", padding="skip")
    first, whole_runs, second, all_whole_runs = in_node(module, body, inputs=inputs, holed=holed)
    assert (whole_runs, all_whole_runs) == ([], ["whole"])
    for answer, given in ((first, inputs), (second, holed)):
        shown = given["attention_mask"][..., None].astype(np.float32)
        assert_close(answer, {"y": ort_answer(model, given)["y"] * shown})


def test_strings_and_seeded_draws_are_as_in_python(tmp_path):
    model = build(
        """(string[N] words) => (string[N] same, string[N] labels, float[3] noise) {
            same = Identity(words)
            labels = ai.onnx.ml.LabelEncoder<keys_strings = ["é", "b"], values_strings = ["x", "ü"],
                default_string = "?">(words)
            noise = RandomUniform<shape = [3], seed = 5.0>()
        }""",
        domains={"ai.onnx.ml": 3},
    )
    inputs = {"words": np.array(["b", "new", "é", "\ufeff", "new"], object)}
    body = """
        const session = await kiln.InferenceSession.create();
        return [await session.run(data.inputs), await session.run(data.inputs)];
    """
    with onnxkiln.load(model, target="native") as session:
        for answer in in_node(exported(model, tmp_path, cpu="simd128"), body, inputs=inputs):
            np.testing.assert_equal(answer, session.run(inputs))


def test_vite_bundles_it_and_typescript_knows_its_outputs(module, page, tmp_path):
    shutil.copytree(module.parent, tmp_path / "model")
    (tmp_path / "node_modules").symlink_to(PACKAGES)
    (tmp_path / "index.html").write_text('<script type="module" src="/main.ts"></script>')
    (tmp_path / "main.ts").write_text(
        """import * as ort from "./model/tiny.mjs";
        export async function total(session: ort.InferenceSession, x: ort.Tensor): Promise<number> {
            // @ts-expect-error
            const places: Float32Array = (await session.run({ x })).places.data;
            const turns = new ort.Tensor("int64", [1], []);
            return (await session.run({ x, turns }, ["total"])).total.data[0];
        }
        Object.assign(window, { ort });"""
    )
    options = "--noEmit --strict --target es2022 --module esnext --moduleResolution bundler"
    node(
        PACKAGES / "typescript/bin/tsc",
        *options.split(),
        "--types",
        "vite/client",
        "main.ts",
        cwd=tmp_path,
    )
    node(PACKAGES / "vite/bin/vite.js", "build", cwd=tmp_path)
    with serving({"/": tmp_path / "dist"}, isolated=True) as site:
        site.files["/bundled.mjs"] = b"export const { InferenceSession, Tensor, env } = ort;"
        page.goto(f"{site.address}/index.html")
        body = f"kiln.env.wasm.proxy = true; {RUN}"
        check_run(in_page(page, "/bundled.mjs", body, inputs=INPUTS), 2)
