// Summarizes a job's verification. Every view that shows a verdict uses it, so that none omits unchecked elements.
/** @import { Job, OutputVerification } from "./api_types.js" */
import { formatCount, formatNumber } from "./format.js";

/** @typedef {{elementCount: number, uncheckedCount: number, maxTolerance: number | null}} VerificationSummary */

/**
 * Combines the verification of all outputs. `maxTolerance` is null if no output reports one.
 * @param {Job["verification"]} verification
 * @returns {VerificationSummary}
 */
export function summarizeVerification(verification) {
  const outputs = Object.values(verification?.outputs ?? {});
  const tolerances = outputs.flatMap(({ max_tolerance }) => (max_tolerance == null ? [] : Number(max_tolerance)));
  return {
    elementCount: outputs.reduce((sum, { elements }) => sum + elements, 0),
    uncheckedCount: outputs.reduce((sum, { unbounded }) => sum + unbounded, 0),
    maxTolerance: tolerances.length ? Math.max(...tolerances) : null,
  };
}

/**
 * Returns whether too few elements were checked for a verdict, by the service's rule.
 * @param {OutputVerification} output
 */
export const isUnverifiable = ({ elements, unbounded }) => unbounded > elements / 2;

/**
 * Formats the unchecked elements as `3 of 64 unchecked`, or returns "" if there are none.
 * @param {VerificationSummary} summary
 */
export const formatUnchecked = ({ elementCount, uncheckedCount }) =>
  uncheckedCount ? `${formatCount(uncheckedCount)} of ${formatCount(elementCount)} unchecked` : "";

/** Formats the verdict of a job that passed, as `verified, tolerance 1.2e-7`. @param {VerificationSummary} summary */
export function formatPassedVerdict({ maxTolerance, uncheckedCount }) {
  const verdict = uncheckedCount ? "partly verified" : "verified";
  return maxTolerance === null ? verdict : `${verdict}, tolerance ${formatNumber(maxTolerance, 2)}`;
}
