// The module's memory, and the allocator that the runtime calls. Only one thread allocates.

const PAGE = 65536;
const FIRST_PAGES = 64;
const MOST_PAGES = 65536;
const GRAIN = 64;

export class Heap {
  #gaps = []; // {start, end} of the free memory below the top, by address.
  #lengths = new Map();
  #words;
  top = 0;

  /** Shared memory reserves all its addresses at once, so a small device gets a lower limit. */
  constructor() {
    for (let maximum = MOST_PAGES; !this.memory; maximum /= 2) {
      try {
        this.memory = new WebAssembly.Memory({ initial: FIRST_PAGES, maximum, shared: true });
        this.limit = maximum * PAGE;
      } catch (cause) {
        if (maximum <= FIRST_PAGES) throw new Error("there is no memory for the model", { cause });
      }
    }
  }

  /** The address of a new block, or 0 if there is no memory. */
  allocate(wanted) {
    const length = Math.ceil(Math.max(wanted, 1) / GRAIN) * GRAIN;
    const place = this.#gaps.findIndex(({ start, end }) => end - start >= length);
    const gap = this.#gaps[place];
    const address = gap?.start ?? Math.ceil(this.top / GRAIN) * GRAIN;
    if (gap) {
      gap.start += length;
      if (gap.start === gap.end) this.#gaps.splice(place, 1);
    } else {
      if (!this.#reach(address + length)) return 0;
      this.top = address + length;
    }
    this.#lengths.set(address, length);
    return address;
  }

  /** As `allocate`, but it throws. `what` names the purpose. */
  require(length, what) {
    const address = this.allocate(length);
    if (!address) throw noMemory(length, what);
    return address;
  }

  free(address) {
    if (!address) return;
    const gaps = this.#gaps;
    const freed = { start: address, end: address + this.#lengths.get(address) };
    this.#lengths.delete(address);
    let place = gaps.findLastIndex(({ start }) => start < address) + 1;
    if (gaps[place]?.start === freed.end) freed.end = gaps.splice(place, 1)[0].end;
    if (gaps[place - 1]?.end === freed.start) freed.start = gaps.splice(--place, 1)[0].start;
    if (freed.end === this.top) this.top = freed.start;
    else gaps.splice(place, 0, freed);
  }

  #reach(end) {
    const missing = end - this.memory.buffer.byteLength;
    if (end > this.limit) return false;
    try {
      if (missing > 0) this.memory.grow(Math.ceil(missing / PAGE));
      return true;
    } catch {
      return false;
    }
  }

  bytes(address, length) {
    return new Uint8Array(this.memory.buffer, address, length);
  }

  /** The int64 word `index` of the array at `address`. */
  word(address, index) {
    return this.#allWords()[address / 8 + index];
  }

  number(address, index) {
    return Number(this.word(address, index));
  }

  setWords(address, index, values) {
    this.#allWords().set(values.map(BigInt), address / 8 + index);
  }

  #allWords() {
    const { buffer } = this.memory;
    if (this.#words?.buffer !== buffer) this.#words = new BigInt64Array(buffer);
    return this.#words;
  }
}

export function noMemory(length, what) {
  const bytes = Number(length).toLocaleString("en-US");
  return new RangeError(`there is no memory for ${what} of ${bytes} bytes`);
}
