// Reads the records of an image's header. onnxkiln/engine/records.py gives their binary form.
import { FIELDS } from "./model.js";

export class Record {
  #view;
  #fields;

  constructor(view, kind, offset = 0) {
    this.#view = view;
    this.#fields = FIELDS[kind];
    this.offset = offset;
  }

  #place(field) {
    return this.offset + 8 * this.#fields.indexOf(field);
  }

  #reference(place) {
    return [this.#view.getUint32(place, true), this.#view.getUint32(place + 4, true)];
  }

  #text(place) {
    return new TextDecoder("utf-8", { ignoreBOM: true }).decode(
      new Uint8Array(this.#view.buffer, ...this.#reference(place)),
    );
  }

  #items(field, read) {
    const [start, length] = this.#reference(this.#place(field));
    return Array.from({ length }, (_, number) => read(start + 8 * number));
  }

  word(field) {
    return this.#view.getBigInt64(this.#place(field), true);
  }

  number(field) {
    return Number(this.word(field));
  }

  text(field) {
    return this.#text(this.#place(field));
  }

  /** Undefined if the field is None. */
  record(field, kind) {
    const [offset, count] = this.#reference(this.#place(field));
    return count ? new Record(this.#view, kind, offset) : undefined;
  }

  numbers(field) {
    return this.#items(field, (place) => Number(this.#view.getBigInt64(place, true)));
  }

  texts(field) {
    return this.#items(field, (place) => this.#text(place));
  }

  records(field, kind) {
    return this.#items(field, (place) => new Record(this.#view, kind, this.#reference(place)[0]));
  }
}
