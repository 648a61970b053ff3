// Encodes link data in a URL fragment, which browsers never send to a server: `#v1=`, then deflated JSON in base64url.
// Every link written in this format must still open in later releases.
import { DiagnosticError } from "./api.js";
import { createDraft } from "./draft.js";

const FRAGMENT_PREFIX = "#v1=";
const MAX_JSON_BYTES = 1 << 20;

/** @typedef {ReturnType<typeof import("./draft.js").createLinkData>} LinkData */

/**
 * Encodes the fragment for the address bar. Data over the size limit is encoded without its typed values, or else not
 * at all, because the previous fragment may hold values that the form no longer shows.
 * @param {LinkData} data
 */
export function encodeAddressFragment(data) {
  const inputs = Object.entries(data.inputs).map(([name, { values, ...fields }]) => [name, fields]);
  return encodeFragment(data)
    .catch(() => encodeFragment({ ...data, inputs: Object.fromEntries(inputs) }))
    .catch(() => "");
}

/** Encodes `data`. Throws a `DiagnosticError` if its JSON exceeds `MAX_JSON_BYTES`. @param {LinkData} data */
export async function encodeFragment(data) {
  const json = new Blob([JSON.stringify(data)]);
  if (json.size > MAX_JSON_BYTES) {
    throw DiagnosticError.create(
      "limit-exceeded",
      "a link holds at most 1 MiB",
      "generate the large inputs, or give them as files",
    );
  }
  const compressed = await new Response(json.stream().pipeThrough(new CompressionStream("deflate"))).bytes();
  return FRAGMENT_PREFIX + compressed.toBase64({ alphabet: "base64url", omitPadding: true });
}

/**
 * Decodes a fragment as a draft. Throws a `DiagnosticError` if it is invalid or inflates beyond `MAX_JSON_BYTES`.
 * @param {string} fragment
 */
export async function decodeFragment(fragment) {
  let remainingBytes = MAX_JSON_BYTES;
  const sizeLimiter = new TransformStream({
    transform: (chunk, stream) => ((remainingBytes -= chunk.length) < 0 ? stream.error() : stream.enqueue(chunk)),
  });
  try {
    const compressed = Uint8Array.fromBase64(fragment.replace(FRAGMENT_PREFIX, ""), { alphabet: "base64url" });
    const json = new Blob([compressed])
      .stream()
      .pipeThrough(new DecompressionStream("deflate"))
      .pipeThrough(sizeLimiter);
    return createDraft(await new Response(json).json());
  } catch {
    throw DiagnosticError.create(
      "bad-link",
      "this link is truncated, or was made by a newer release",
      "ask the sender for the complete link",
    );
  }
}
