// Checks the arguments of a run. That free sizes agree with one another is for the plan to check.
import { ABI, MODEL } from "./model.js";
import { Tensor, showShape, tensorFault } from "./tensor.js";

const listed = (specs) => specs.map(({ name }) => `"${name}"`).join(", ") || "none";
const isPlainObject = (value) =>
  typeof value === "object" &&
  value !== null &&
  !(Symbol.iterator in value) &&
  !(value instanceof Tensor);

function inputFault(tensor, spec) {
  if (!(tensor instanceof Tensor)) return "is not a Tensor";
  if (tensor.location === "none") return "is disposed";
  if (tensor.location !== "cpu") return `is in a ${tensor.location}, but must be on the CPU`;
  if (tensor.type !== spec.type) return `is ${tensor.type}, but the model takes ${spec.type}`;
  const fits = (size, axis) =>
    typeof spec.shape[axis] === "number" ? size === spec.shape[axis] : size <= ABI.LONGEST_AXIS;
  if (tensor.dims.length !== spec.shape.length || !tensor.dims.every(fits)) {
    const wanted = showShape(spec.shape.map((size) => (size === "" ? "?" : size)));
    return `has the shape ${showShape(tensor.dims)}, but the model takes ${wanted}`;
  }
  return tensorFault(tensor);
}

/** A tensor or undefined for each of the model's inputs. A stream feeds the state itself. */
export function checkedInputs(feeds, isStream) {
  if (!isPlainObject(feeds)) {
    throw new TypeError(
      `feeds must be an object of name to Tensor. The model takes ${listed(MODEL.inputs)}`,
    );
  }
  const given = new Map(Object.entries(feeds).filter(([, tensor]) => tensor !== undefined));
  const stray = [...given.keys()].find((name) => !MODEL.inputs.some((spec) => spec.name === name));
  if (stray !== undefined) {
    throw new TypeError(`the model has no input "${stray}". It has ${listed(MODEL.inputs)}`);
  }
  return MODEL.inputs.map((spec) => {
    const tensor = given.get(spec.name);
    if (tensor === undefined && (spec.optional || (isStream && spec.isState))) return undefined;
    const fault = tensor === undefined ? "is missing" : inputFault(tensor, spec);
    if (fault) throw new TypeError(`input "${spec.name}" ${fault}`);
    return { type: tensor.type, dims: [...tensor.dims], data: tensor.data };
  });
}

/**
 * What follows the feeds: `(options?)` or `(fetches, options?)`. Fetches are names, or an object
 * of name to null or to a tensor that receives the output.
 */
export function checkedFetches(second, third, isStream) {
  const outputs = MODEL.outputs.filter((spec) => !(isStream && spec.isState));
  const namesOutput = (spec) => second[spec.name] === null || second[spec.name] instanceof Tensor;
  if (!Array.isArray(second) && second != null && !isPlainObject(second)) {
    throw new TypeError("the second argument must be a list of output names, or options");
  }
  const hasFetches = Array.isArray(second) || (second != null && outputs.some(namesOutput));
  const names = hasFetches ? (Array.isArray(second) ? second : Object.keys(second)) : undefined;
  if (names?.length === 0) throw new TypeError("the list of outputs is empty");
  const wanted = [...new Set(names ?? outputs.map(({ name }) => name))].map((name) => {
    const spec = outputs.find((each) => each.name === name);
    if (!spec) throw new TypeError(`the model has no output "${name}". It has ${listed(outputs)}`);
    return MODEL.outputs.indexOf(spec);
  });
  const buffers = hasFetches && !Array.isArray(second) ? second : {};
  return { wanted, buffers, options: (hasFetches || second == null ? third : second) ?? {} };
}

/** An AbortSignal, as far as the engine uses one, that also follows the option `terminate`. */
export function signalOf(options) {
  return {
    get aborted() {
      return Boolean(options.terminate || options.signal?.aborted);
    },
    throwIfAborted() {
      options.signal?.throwIfAborted();
      if (options.terminate) throw new DOMException("the run was cancelled", "AbortError");
    },
  };
}

export function checkedCount(what, count, least) {
  if (Number.isSafeInteger(count) && count >= least) return count;
  throw new TypeError(`${what} must be a whole number, ${least} or more, not ${String(count)}`);
}

/** The outputs by name, in the caller's tensors where it gave any. */
export function answerOf(wanted, outputs, buffers) {
  const named = wanted.map((number, place) => {
    const { name } = MODEL.outputs[number];
    const { type, dims, data } = outputs[place];
    const buffer = Object.hasOwn(buffers, name) && buffers[name];
    if (!buffer) return [name, new Tensor(type, data, dims)];
    const [given, made] = [buffer, { type, dims }].map(
      (x) => `${x.type} of shape ${showShape(x.dims)}`,
    );
    if (given !== made) {
      throw new TypeError(`the tensor for output "${name}" is ${given}, but the output is ${made}`);
    }
    if (type === "string") data.forEach((text, index) => (buffer.data[index] = text));
    else new data.constructor(buffer.data.buffer, buffer.data.byteOffset, data.length).set(data);
    return [name, buffer];
  });
  return Object.fromEntries(named);
}
