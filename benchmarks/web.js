// One contender in a page of its own: an export's module, or onnxruntime-web. See web.py.
let runtime, session, feeds, answer;

/** The bytes of a file, from the browser's cache after the first time. */
async function cached(url) {
  const cache = await caches.open("peer");
  if (!(await cache.match(url))) await cache.add(url);
  return new Uint8Array(await (await cache.match(url)).arrayBuffer());
}

const downloaded = async (url) => new Uint8Array(await (await fetch(url)).arrayBuffer());

/** `model` and the files after it are only for onnxruntime-web. */
export async function open({ module, threads, simd, cache = false, model, wasm, data = [] }) {
  const files = model && Promise.all([model, wasm, ...data].map(cache ? cached : downloaded));
  runtime = await import(module);
  runtime.env.wasm.numThreads = threads;
  runtime.env.logLevel = "error";
  if (!model) {
    runtime.env.wasm.simd = simd;
    session = await runtime.InferenceSession.create({ cache });
    return;
  }
  const [bytes, wasmBinary, ...parts] = await files;
  runtime.env.wasm.wasmBinary = wasmBinary;
  const externalData = parts.map((part, n) => ({ path: data[n].split("/").pop(), data: part }));
  session = await runtime.InferenceSession.create(bytes, { externalData });
}

const ARRAYS = { float32: Float32Array, int64: BigInt64Array };

async function withData(input) {
  return { ...input, data: new ARRAYS[input.type]((await downloaded(input.url)).buffer) };
}

function setFeeds(inputs) {
  feeds = {};
  for (const { name, type, data, dims } of inputs) feeds[name] = new runtime.Tensor(type, data, dims);
}

export const setInputs = async (inputs) => setFeeds(await Promise.all(inputs.map(withData)));

/** Some elements of the last run's first output, spread over all of it. */
export function sample() {
  const { data } = answer[session.outputNames[0]];
  const step = Math.ceil(data.length / 4096);
  return Array.from(data.filter((_, index) => index % step === 0));
}

async function medianSeconds(step, seconds) {
  const times = [];
  for (const end = performance.now() + 1e3 * seconds; !times.length || performance.now() < end; ) {
    const start = performance.now();
    await step();
    times.push((performance.now() - start) / 1e3);
  }
  return times.sort((a, b) => a - b)[(times.length - 1) >> 1];
}

export const timeRuns = (seconds) =>
  medianSeconds(async () => (answer = await session.run(feeds)), seconds);

/** The seconds from the import to the first answer, with files in the browser's cache. */
export async function timeStart({ options, inputs }) {
  const ready = await Promise.all(inputs.map(withData));
  const start = performance.now();
  await open({ ...options, cache: true });
  setFeeds(ready);
  await session.run(feeds);
  const seconds = (performance.now() - start) / 1e3;
  await session.release();
  return seconds;
}

/** The seconds for one token after the prompt in `feeds`. onnxruntime-web gets its past back. */
export async function timeDecoding(seconds) {
  const ones = (n) => new runtime.Tensor("int64", new BigInt64Array(n).fill(1n), [1, n]);
  const stream = session.stream?.();
  let length = feeds.input_ids.dims[1];
  let past = feeds;
  async function step(input_ids) {
    const inputs = { input_ids, attention_mask: ones(length++) };
    if (stream) return stream.run(inputs, { lastRows: 1 });
    const outputs = Object.entries(await session.run({ ...past, ...inputs }));
    const caches = outputs.filter(([name]) => name.startsWith("present"));
    past = Object.fromEntries(caches.map(([n, x]) => [n.replace("present", "past_key_values"), x]));
  }
  await step(feeds.input_ids);
  const result = await medianSeconds(() => step(ones(1)), seconds);
  await stream?.release();
  return result;
}
