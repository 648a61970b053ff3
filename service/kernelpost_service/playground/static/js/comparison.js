// Runs the jobs of the Compare tab: one request in several variants, each measured against a high-precision baseline.
// Every job is deleted once its results have been read.
/** @import { Tensor } from "./tensor.js" */
/** @import { VerificationSummary } from "./verdict.js" */
/** @import { Job, JobRequest } from "./api_types.js" */
import { DiagnosticError, deleteJob, runJob } from "./api.js";
import { convertToFloat64, fetchTensor, forEachChunk } from "./tensor.js";
import { summarizeVerification } from "./verdict.js";

/** @typedef {{label: string, fields: Record<string, string>}} Variant */
/**
 * @typedef {object} Measurement The result of one variant: its figures, or its `failure`.
 * @property {string} label
 * @property {number} [medianMs]
 * @property {number} [maxUlp]
 * @property {number} [relativeError] Against the baseline, if there is one.
 * @property {VerificationSummary} verification
 * @property {DiagnosticError} [failure]
 */
/** @typedef {{dtype: string, outputs: Tensor[]}} Baseline */

/**
 * Returns the Cartesian product of the non-empty axes, merging the labels and fields of each combination.
 * @param {Variant[][]} axes
 */
export function combineVariants(axes) {
  /** @type {Variant[]} */
  let variants = [{ label: "", fields: {} }];
  for (const axis of axes.filter((options) => options.length)) {
    variants = variants.flatMap((partialVariant) =>
      axis.map(({ label, fields }) => ({
        label: partialVariant.label ? `${partialVariant.label} · ${label}` : label,
        fields: { ...partialVariant.fields, ...fields },
      })),
    );
  }
  return variants;
}

/** Downloads all outputs of a job. @param {Job} job */
const fetchOutputs = (job) => Promise.all(Object.values(job.outputs).map(fetchTensor));

/**
 * Runs the request with `T` as float64, or as float32 if that fails, and returns the outputs. Errors are compared
 * against them because ULPs of different dtypes are not comparable.
 * @param {JobRequest} request
 * @param {AbortSignal} signal
 * @returns {Promise<Baseline | null>} Null if the job fails with both dtypes.
 */
export async function runBaseline({ spec, sizes, inputs }, signal) {
  for (const dtype of ["float64", "float32"]) {
    signal.throwIfAborted();
    const job = await runJob({ spec, sizes: sizes ?? {}, inputs: inputs ?? {}, dtype }, signal).catch(() => null);
    if (!job) continue;
    const outputs = job.status === "succeeded" ? await fetchOutputs(job) : null;
    deleteJob(job);
    if (outputs) return { dtype, outputs };
  }
  return null;
}

/**
 * Returns the maximum absolute difference divided by the baseline's maximum finite magnitude. The result is infinite if
 * the tensors differ at a non-finite element.
 * @param {Tensor} output
 * @param {Tensor} baseline
 */
async function computeRelativeError(output, baseline) {
  let [maxDifference, maxMagnitude] = [0, 0];
  await forEachChunk(baseline, (expected, start) => {
    const actual = convertToFloat64(output, start, start + expected.length);
    for (let index = 0; index < expected.length; index++) {
      if (Number.isFinite(expected[index])) maxMagnitude = Math.max(maxMagnitude, Math.abs(expected[index]));
      if (actual[index] === expected[index] || Object.is(actual[index], expected[index])) continue;
      maxDifference = Math.max(maxDifference, Math.abs(actual[index] - expected[index]) || Infinity);
    }
  });
  return maxDifference && maxDifference / maxMagnitude;
}

/**
 * Benchmarks and verifies one variant. A failure is returned in the measurement, not thrown.
 * @param {JobRequest} request
 * @param {Variant} variant
 * @param {Baseline | null} baseline
 * @param {AbortSignal} signal
 * @returns {Promise<Measurement>}
 */
export async function measureVariant({ expect, ...request }, { label, fields }, baseline, signal) {
  let job;
  try {
    job = await runJob({ ...request, ...fields, verify: true, benchmark: true }, signal);
    if (job.status !== "succeeded") throw DiagnosticError.fromJob(job);
    const maxUlp = Math.max(0, ...Object.values(job.verification?.outputs ?? {}).map(({ max_ulp }) => Number(max_ulp)));
    const outputs = baseline ? await fetchOutputs(job) : [];
    const errors = await Promise.all(
      baseline?.outputs.map((baselineOutput, index) => computeRelativeError(outputs[index], baselineOutput)) ?? [],
    );
    const relativeError = baseline ? Math.max(0, ...errors) : undefined;
    return {
      label,
      medianMs: job.benchmark?.median_ms,
      maxUlp,
      relativeError,
      verification: summarizeVerification(job.verification),
    };
  } catch (exception) {
    return {
      label,
      failure: DiagnosticError.fromException(exception),
      verification: summarizeVerification(job?.verification),
    };
  } finally {
    if (job) deleteJob(job);
  }
}
