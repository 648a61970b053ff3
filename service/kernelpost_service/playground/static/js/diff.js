// Computes a shortest edit script between two sequences with Myers' algorithm. The `same` and `removed` edits always
// reproduce the first sequence, and the `same` and `added` edits the second.

/** Beyond this edit distance, everything is reported as replaced, because the search needs quadratic memory. */
const MAX_EDITS = 2000;

/** @typedef {{kind: "same" | "removed" | "added", text: string}} Edit */

/** Returns an edit of the given kind for each text. @type {(kind: Edit["kind"], texts: string[]) => Edit[]} */
const createEdits = (kind, texts) => texts.map((text) => ({ kind, text }));

/** Returns whether any edit adds or removes an item. @param {Edit[]} edits */
export const hasChanges = (edits) => edits.some(({ kind }) => kind !== "same");

/**
 * Returns the edits that turn `before` into `after`.
 * @param {string[]} before
 * @param {string[]} after
 * @returns {Edit[]}
 */
export function computeDiff(before, after) {
  /**
   * For each edit count, the furthest index in `before` reached on each diagonal, starting with the lowest diagonal.
   */
  const frontiers = [];
  for (let editCount = 0; editCount <= MAX_EDITS; editCount++) {
    const frontier = new Int32Array(editCount + 1);
    frontiers.push(frontier);
    for (let diagonalIndex = 0; diagonalIndex <= editCount; diagonalIndex++) {
      let beforeIndex = editCount ? selectPredecessor(frontiers[editCount - 1], diagonalIndex).beforeIndex : 0;
      const diagonal = 2 * diagonalIndex - editCount;
      while (beforeIndex < before.length && before[beforeIndex] === after[beforeIndex - diagonal]) beforeIndex++;
      frontier[diagonalIndex] = beforeIndex;
      if (beforeIndex >= before.length && beforeIndex - diagonal >= after.length)
        return backtrackEdits(before, after, frontiers, diagonalIndex);
    }
  }
  return [...createEdits("removed", before), ...createEdits("added", after)];
}

/**
 * Selects the insertion or deletion that reaches furthest on a diagonal, and returns the index in `before` after it.
 * @param {Int32Array} previousFrontier
 * @param {number} diagonalIndex
 */
function selectPredecessor(previousFrontier, diagonalIndex) {
  const isInsertion =
    diagonalIndex === 0 ||
    (diagonalIndex < previousFrontier.length && previousFrontier[diagonalIndex - 1] < previousFrontier[diagonalIndex]);
  return {
    isInsertion,
    beforeIndex: isInsertion ? previousFrontier[diagonalIndex] : previousFrontier[diagonalIndex - 1] + 1,
  };
}

/**
 * Reconstructs the edits by walking back through `frontiers` from the final diagonal.
 * @type {(before: string[], after: string[], frontiers: Int32Array[], diagonalIndex: number) => Edit[]}
 */
function backtrackEdits(before, after, frontiers, diagonalIndex) {
  const runs = [];
  for (let editCount = frontiers.length - 1; editCount > 0; editCount--) {
    const { isInsertion, beforeIndex } = selectPredecessor(frontiers[editCount - 1], diagonalIndex);
    runs.push(createEdits("same", before.slice(beforeIndex, frontiers[editCount][diagonalIndex])));
    runs.push(
      isInsertion
        ? createEdits("added", [after[beforeIndex - (2 * diagonalIndex - editCount) - 1]])
        : createEdits("removed", [before[beforeIndex - 1]]),
    );
    if (!isInsertion) diagonalIndex--;
  }
  runs.push(createEdits("same", before.slice(0, frontiers[0][0])));
  return runs.reverse().flat();
}
