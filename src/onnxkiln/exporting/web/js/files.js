// Gets the export's code and weights: from the network, the browser's cache or Node's disk.
import { noMemory } from "./heap.js";
import { ABI, CHECKSUM_FACTOR, MAGIC, MODEL } from "./model.js";

const CACHE = "onnxkiln";
const CHUNK_BYTES = 1 << 20;

export const IS_NODE = Boolean(globalThis.process?.versions?.node) && !globalThis.process.type;

/** The name is not a literal, so that bundlers leave it alone. */
export const importAtRunTime = (name) => import(/* @vite-ignore */ /* webpackIgnore: true */ name);

const hex = (bytes) => Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
const shown = (url) => (url.protocol === "data:" ? "the inlined file" : url.href);

/** A URL, or in Node also a path. */
export async function resolved(place) {
  if (IS_NODE && !/^[a-z][a-z\d+.-]+:/i.test(place)) {
    return (await importAtRunTime("node:url")).pathToFileURL(place);
  }
  return new URL(place, globalThis.document?.baseURI ?? globalThis.location?.href);
}

/** A chunk lasts until the next one. Reading into one buffer is twice as fast, where it works. */
async function* chunksOf({ body }) {
  let reader;
  let buffer;
  try {
    reader = body.getReader({ mode: "byob" });
    buffer = new ArrayBuffer(CHUNK_BYTES);
  } catch {
    reader = body.getReader();
  }
  try {
    for (let next; !(next = await reader.read(buffer && new Uint8Array(buffer))).done;) {
      buffer &&= next.value.buffer;
      yield next.value;
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}

/** Yields the bytes of a file as they arrive. `cache` is the mode of the HTTP cache. */
async function* download(url, signal, cache) {
  try {
    if (url.protocol === "file:" && IS_NODE) {
      const { createReadStream } = await importAtRunTime("node:fs");
      return yield* createReadStream(url, { signal, highWaterMark: CHUNK_BYTES });
    }
    const response = await fetch(url, { signal, cache });
    if (!response.ok) throw new Error(`the server answered with status ${response.status}`);
    yield* chunksOf(response);
  } catch (cause) {
    signal?.throwIfAborted();
    throw new Error(`cannot read ${shown(url)}: ${cause.message}`, { cause });
  }
}

export async function readWhole(url, signal, cache) {
  const chunks = [];
  for await (const chunk of download(url, signal, cache))
    chunks.push(Uint8Array.prototype.slice.call(chunk));
  return new Uint8Array(await new Blob(chunks).arrayBuffer());
}

const placeOf = (file, folder) => (folder ? new URL(file.name, folder) : file.url());

function runsRightly({ probe }) {
  try {
    const module = new WebAssembly.Module(Uint8Array.from(atob(probe), (c) => c.charCodeAt(0)));
    return new WebAssembly.Instance(module).exports.probe() === 1;
  } catch {
    return false;
  }
}

/** The best build that this engine runs. One with a probe needs more than plain SIMD. */
export function chooseBuild(onlyPlainSimd) {
  const build = MODEL.builds.find((each) => !each.probe || (!onlyPlainSimd && runsRightly(each)));
  if (!build)
    throw new Error(`${MODEL.name} was exported only for relaxed SIMD, which is not here`);
  return build;
}

export async function compileBuild(build, { folder, signal }) {
  const url = placeOf(build, folder);
  let fault;
  // The HTTP cache may hold the file of an earlier export.
  for (const cache of ["default", "reload"]) {
    const bytes = await readWhole(url, signal, cache);
    try {
      const module = await WebAssembly.compile(bytes);
      const [stamp] = WebAssembly.Module.customSections(module, "stamp");
      if (stamp && hex(new Uint8Array(stamp)) === MODEL.weights.stamp) return module;
      fault = `belongs to another export than ${MODEL.name}.mjs`;
    } catch (cause) {
      fault = `is not WebAssembly that this engine can compile: ${cause.message}`;
    }
  }
  throw new Error(`${shown(url)} ${fault}`);
}

/** Copy the chunks to `target`, and verify each block while it is still in the CPU's cache. */
async function receive(chunks, url, target, checksum, report) {
  const { size, stamp } = MODEL.weights;
  const refuse = (fault) => new Error(`${shown(url)} ${fault}`);
  let loaded = 0;
  let verified = 0;
  let folded = 0n;
  const checkStamp = () => {
    const found = hex(target.subarray(0, Math.min(loaded, stamp.length / 2)));
    if (!found.startsWith(MAGIC)) throw refuse("is not the weights of an export");
    if (!stamp.startsWith(found)) throw refuse(`belongs to another export than ${MODEL.name}.mjs`);
  };
  for await (const chunk of chunks) {
    const isStart = loaded < stamp.length / 2;
    target.set(chunk.subarray(0, size - loaded), loaded);
    loaded += chunk.length;
    if (isStart && loaded >= stamp.length / 2) checkStamp();
    if (loaded > size) throw refuse(`is damaged: it is longer than ${size} bytes`);
    while (verified < loaded && (verified + ABI.BLOCK_BYTES <= loaded || loaded === size)) {
      const length = Math.min(ABI.BLOCK_BYTES, size - verified);
      const sum = checksum(BigInt(target.byteOffset + verified), BigInt(length));
      folded = BigInt.asUintN(64, folded * CHECKSUM_FACTOR + sum);
      verified += length;
    }
    report(loaded);
  }
  checkStamp();
  if (loaded < size) throw refuse(`is cut short: it has ${loaded} of ${size} bytes`);
  if (folded !== MODEL.weights.checksum) throw refuse("is damaged: it fails its checksum");
}

/** Store verified weights, a slice at a time, and delete those of earlier exports at this URL. */
async function keep(cache, key, weights) {
  for (const stale of await cache.keys(key, { ignoreSearch: true })) await cache.delete(stale);
  let sent = 0;
  const slices = new ReadableStream({
    pull(controller) {
      if (sent >= weights.length) return controller.close();
      controller.enqueue(weights.slice(sent, (sent += CHUNK_BYTES)));
    },
  });
  await cache.put(key, new Response(slices));
}

/** The browser's cache, if it may be used, and the response in it that has these weights. */
export async function lookUpWeights({ folder, cache: mayCache }) {
  const found = {};
  try {
    const url = placeOf(MODEL.weights, folder);
    if (mayCache === false || !url.protocol.startsWith("http")) return found;
    found.key = `${url.origin}${url.pathname}?${MODEL.weights.stamp.slice(MAGIC.length, MAGIC.length + 32)}`;
    found.cache = await caches.open(CACHE);
    found.kept = await found.cache.match(found.key);
  } catch {
    // There is no cache in Node, on an insecure origin or in some private windows.
  }
  return found;
}

/** Read the weights into the heap. `stored` settles once the browser's cache has them too. */
export async function loadWeights(
  heap,
  checksum,
  { cache, key, kept },
  { folder, signal, onProgress },
) {
  const { size } = MODEL.weights;
  const url = placeOf(MODEL.weights, folder);
  const address = heap.allocate(size);
  if (!address) throw noMemory(size, "weights");
  const target = heap.bytes(address, size);
  const read = (chunks, fromCache) =>
    receive(chunks, url, target, checksum, (loaded) => {
      signal?.throwIfAborted();
      onProgress?.({ loaded, total: size, fromCache });
    });

  try {
    if (kept) return await read(chunksOf(kept), true).then(() => ({ address }));
  } catch {
    signal?.throwIfAborted(); // Otherwise the cached copy is damaged, and the download replaces it.
  }
  await read(download(url, signal, cache ? "no-store" : "no-cache"), false);
  // If the cache is full, the next visit downloads them again.
  return { address, stored: cache && keep(cache, key, target).catch(() => {}) };
}
