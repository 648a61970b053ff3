// Type definitions for the parts of the service's JSON that the page reads. Property names are those of the HTTP API.

/**
 * @typedef {object} Diagnostic
 * @property {"error" | "warning" | "note"} severity
 * @property {string} code
 * @property {string} message
 * @property {number | null} [line]
 * @property {number | null} [column]
 * @property {number | null} [end_line]
 * @property {number | null} [end_column]
 * @property {string | null} [hint]
 */

/** @typedef {{dtype: string, dims: string[]}} Declaration */

/**
 * @typedef {object} Signature The response of `/v1/check`.
 * @property {Record<string, Declaration>} inputs
 * @property {Record<string, Declaration>} outputs
 * @property {Record<string, number | null>} sizes
 * @property {boolean} uses_dtype
 * @property {Diagnostic[]} diagnostics
 */

/** @typedef {{name: string, target: string, native_half: boolean}} Device */
/** @typedef {{dtype: string, shape: number[], url: string}} Output */
/** @typedef {number | bigint | boolean | string} Scalar */

/**
 * @typedef {object} OutputVerification
 * @property {string} against
 * @property {number} elements
 * @property {number} mismatches
 * @property {number | bigint} max_ulp
 * @property {number} max_abs_error
 * @property {number | null} [max_tolerance]
 * @property {number} unbounded The number of unchecked elements.
 * @property {{position: number[], got: Scalar, expected: Scalar} | null} [worst]
 * @property {{label: string, count: number}[]} histogram
 */

/**
 * @typedef {object} Benchmark
 * @property {number} median_ms
 * @property {number} cold_median_ms
 * @property {number} noise
 * @property {number} samples
 * @property {number} gb_per_s
 * @property {number} gflop_per_s
 * @property {{gb_per_s: number, gflop_per_s: number} | null} [ceilings]
 * @property {number | null} [bandwidth_share]
 * @property {number | null} [compute_share]
 * @property {string | null} [bound]
 */

/**
 * @typedef {object} Artifacts
 * @property {{name: string, text: string}[]} stages
 * @property {string} source
 * @property {string | null} [ptx]
 * @property {string} log
 * @property {{name: string, registers?: number | null, shared_bytes?: number | null, spill_bytes?: number | null}[]} kernels
 */

/**
 * @typedef {object} Progress
 * @property {"queued" | "running" | "succeeded" | "failed" | "cancelled"} status
 * @property {string | null} [phase]
 * @property {string | null} [detail]
 * @property {{position: number, waiting_for: string} | null} [queue]
 */

/**
 * @typedef {object} Job
 * @property {string} id
 * @property {Progress["status"]} status
 * @property {boolean} cached
 * @property {{name: string, target: string, f16?: string | null} | null} [device]
 * @property {Record<string, Output>} outputs
 * @property {Diagnostic[]} diagnostics
 * @property {Record<string, number>} timings
 * @property {{passed: boolean, outputs: Record<string, OutputVerification>} | null} [verification]
 * @property {Benchmark | null} [benchmark]
 * @property {{knobs: Record<string, number>, default_ms: number, best_ms: number, candidates: number} | null} [tuning]
 * @property {Artifacts | null} [artifacts]
 */

/** @typedef {{spec: string} & Record<string, any>} JobRequest An input may be a `File`. */
/** @typedef {{name: string, title: string, description: string, request: JobRequest}} Example */

/**
 * @typedef {object} Catalog
 * @property {Example[]} examples
 * @property {string[]} functions
 * @property {string[]} primitives
 * @property {string[]} constants
 * @property {string[]} dtypes
 * @property {string[]} dtype_aliases
 * @property {{precision: string[], f16: string[]}} choices
 * @property {boolean} has_editor
 */

export {};
