// The Tensor of onnxruntime-web, for data on the CPU.

export const ARRAYS = {
  float32: Float32Array,
  float64: Float64Array,
  float16: globalThis.Float16Array ?? Uint16Array,
  bfloat16: Uint16Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
  bool: Uint8Array,
  string: Array,
};
// The type of a typed array that comes without one.
const isPlainType = (type) => ARRAYS[type].name.toLowerCase().replace("big", "") === `${type}array`;

export const sizeOf = (dims) => dims.reduce((size, length) => size * length, 1);
export const showShape = (dims) => `[${dims.join(", ")}]`;
const kindOf = (data) => Object.prototype.toString.call(data).slice(8, -1);

/** Why `data` cannot be the elements of such a tensor, if it cannot. */
export function tensorFault({ type, data, dims }) {
  if (!Array.isArray(dims) || !dims.every((size) => Number.isSafeInteger(size) && size >= 0)) {
    return `has the shape ${JSON.stringify(dims, (_, x) => (typeof x === "bigint" ? `${x}n` : x))}, which is not a list of whole numbers`;
  }
  const alternative = { float16: "Uint16Array", uint8: "Uint8ClampedArray" }[type];
  if (![ARRAYS[type].name, alternative].includes(kindOf(data))) {
    return `is ${type}, so its data must be ${ARRAYS[type].name}, not ${kindOf(data)}`;
  }
  if (data.length !== sizeOf(dims)) {
    return `has the shape ${showShape(dims)}, but its data has ${data.length} elements`;
  }
  if (type === "string" && !data.every((text) => typeof text === "string")) {
    return "is of type string, but holds something else";
  }
}

function typeOf(data) {
  if (Array.isArray(data)) return { string: "string", boolean: "bool" }[typeof data[0]];
  const kind = kindOf(data).replace("Clamped", "");
  return Object.keys(ARRAYS).find((type) => ARRAYS[type].name === kind && isPlainType(type));
}

function elements(type, data) {
  if (type === "float16" && data instanceof Uint16Array) {
    return new ARRAYS.float16(data.buffer, data.byteOffset, data.length);
  }
  if (!Array.isArray(data) || type === "string") return data;
  if (ARRAYS[type] === Uint16Array && type !== "uint16") {
    throw new TypeError(`a ${type} tensor takes its bits in a Uint16Array, not numbers`);
  }
  return ARRAYS[type].from(data, type.endsWith("int64") ? BigInt : Number);
}

export class Tensor {
  /** `new Tensor(type, data, dims?)`, or `new Tensor(data, dims?)` if the data shows its type. */
  constructor(...given) {
    const [type, data, dims] = typeof given[0] === "string" ? given : [typeOf(given[0]), ...given];
    if (!Object.hasOwn(ARRAYS, type)) {
      const known = Object.keys(ARRAYS).join(", ");
      throw new TypeError(`a tensor's type must be one of ${known}, not ${type}`);
    }
    this.type = type;
    this.cpuData = elements(type, data);
    this.dims = dims ?? [data?.length ?? 0];
    this.dataLocation = "cpu";
    const fault = tensorFault(this);
    if (fault) throw new TypeError(`the tensor ${fault}`);
    this.size = this.cpuData.length;
  }

  // Libraries mix these tensors with those of onnxruntime-web, and test both with `instanceof`.
  static [Symbol.hasInstance](value) {
    return typeof value?.dataLocation === "string" && Array.isArray(value.dims);
  }

  get location() {
    return this.dataLocation;
  }

  get data() {
    if (this.dataLocation === "none") throw new Error("the tensor is disposed");
    return this.cpuData;
  }

  async getData() {
    return this.data;
  }

  reshape(dims) {
    return new Tensor(this.type, this.data, dims);
  }

  dispose() {
    this.cpuData = undefined;
    this.dataLocation = "none";
  }
}
