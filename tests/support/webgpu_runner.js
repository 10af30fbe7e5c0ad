// Runs a model on WebGPU, and reports what onnxruntime-web keeps quiet about:
// the nodes that it placed on the CPU, and errors from the GPU.

const DIST = "/node_modules/onnxruntime-web/dist/";
// What `import "onnxruntime-web"` and `import "onnxruntime-web/webgpu"` resolve to.
const BUILDS = { jsep: "ort.min.mjs", native: "ort.webgpu.min.mjs" };

// Placement shows only in the verbose log, so the console is tapped before the runtime loads.
let log = [];
for (const level of ["log", "warn", "error"]) {
  console[level] = (...parts) => log.push(parts.join(" "));
}

function nodesOnCpu() {
  const lines = log.filter((line) => line.includes("VerifyEachNodeIsAssignedToAnEp"));
  if (lines.length === 0) return null;
  const nodes = [];
  let provider;
  for (const line of lines) {
    const heading = line.match(/(All nodes|Node\(s\)) placed on \[(\w+)\]\. Number of nodes: (\d+)/);
    const node = line.match(/\]\s+(\w+) \((.*)\)/);
    if (heading) provider = heading[2];
    if (provider !== "CPUExecutionProvider") continue;
    // In this case the log gives a count, and no names.
    if (heading?.[1] === "All nodes") return Array(+heading[3]).fill({ operator: "", name: "" });
    if (node && !heading) nodes.push({ operator: node[1], name: node[2] });
  }
  return nodes;
}

export async function openRuntime(build) {
  const ort = await import(DIST + BUILDS[build]);
  ort.env.wasm.numThreads = 1;
  ort.env.logLevel = "verbose";

  // JSEP asks for a device of its own. The native build gets one with WebGPU's default limits.
  const provider = { name: "webgpu" };
  if (build === "native") {
    provider.device = await (await navigator.gpu.requestAdapter()).requestDevice();
  }

  // Without inputs, the model is only placed. Tensors are {type, dims, data}.
  return async function run(model, inputs) {
    const result = { onCpu: null, errors: [], outputs: {}, buffers: null };
    const note = (event) => result.errors.push(event.error.message);
    let session, device;
    log = [];
    try {
      const options = { executionProviders: [provider], logSeverityLevel: 0 };
      session = await ort.InferenceSession.create(model, options);
      device = provider.device ?? (await ort.env.webgpu.device);
      // JSEP's run() succeeds after a GPU error. This event is the only sign of one.
      device.addEventListener("uncapturederror", note);
      result.buffers = device.limits.maxStorageBuffersPerShaderStage;
      if (inputs) {
        const feeds = {};
        for (const [name, { type, dims, data }] of Object.entries(inputs)) {
          feeds[name] = new ort.Tensor(type, data, dims);
        }
        for (const [name, { type, dims, data }] of Object.entries(await session.run(feeds))) {
          result.outputs[name] = { type, dims, data: Array.from(data, Number) };
        }
        await device.queue.onSubmittedWorkDone();
      }
    } catch (error) {
      result.errors.push(String(error));
    }
    result.onCpu = nodesOnCpu();
    device?.removeEventListener("uncapturederror", note);
    await session?.release();
    return result;
  };
}
