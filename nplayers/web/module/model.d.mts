/** A new instance of the model, with its own memory. */
export function load(): Promise<Model>;

export interface Model {
  /** The raw outputs for one sample, both in C order. A wrong type or length throws. */
  run(sample: Float32Array): Float32Array;
  /** The answer for one sample. An image or a row is prepared as `nplayers predict` does. */
  predict(source: Source): Promise<Answer>;
  /** For a model of signals or sound, the answer for each window of a CSV or WAV file. */
  predictFile(file: Blob): Promise<(Answer & Stretch)[]>;
  readonly task: "classification" | "multilabel" | "regression" | "anomaly" | "segmentation";
  /** The names of the outputs, if the model has them. */
  readonly classes: readonly string[] | null;
  /** The inputs of a table's model, in the order that `run` takes them. */
  readonly columns: readonly Column[] | null;
  /** The score above which a detector reports an anomaly. */
  readonly threshold: number | null;
  readonly inputShape: readonly number[];
  readonly outputShape: readonly number[];
}

/** Node has no ImageBitmapSource, so this takes the type from the DOM's library if it is there. */
export type BrowserImage = typeof globalThis extends {
  createImageBitmap(image: infer Source, ...rest: any[]): unknown;
}
  ? Source
  : never;

/** Decoded RGB or RGBA bytes, row by row, as in an ImageData. */
export interface Pixels {
  data: Uint8Array | Uint8ClampedArray;
  width: number;
  height: number;
}

/** A table's cells by their columns' names. null is a missing cell. */
export type Row = Record<string, string | number | boolean | null>;

export interface Column {
  name: string;
  /** `run` takes a category as its index in this list. null for a column of numbers. */
  categories: readonly string[] | null;
  /** For numbers, a range that holds those of training. */
  range: readonly [number, number] | null;
  unit: string;
}

/** Counted from 0, in rows of data or in steps at the model's sample rate. `end` is excluded. */
export interface Stretch {
  start: number;
  end: number;
}

export interface ClassificationAnswer {
  label: string;
  probabilities: Record<string, number>;
}

export interface MultilabelAnswer {
  /** The labels that are more likely than not, the likeliest first. */
  label: string[];
  probabilities: Record<string, number>;
}

export interface RegressionAnswer {
  values: Record<string, number>;
}

export interface AnomalyAnswer {
  label: "anomaly" | "normal";
  score: number;
}
