// The container of WAV and WebP files.

/** The chunks of a RIFF file of this `form`, as views by their tags. null for any other file. */
export function chunksOf(buffer, form) {
  const view = new DataView(buffer);
  const tag = (at) => String.fromCharCode(...new Uint8Array(buffer, at, 4));
  if (view.byteLength < 12 || !["RIFF", "RF64"].includes(tag(0)) || tag(8) !== form) return null;
  const chunks = new Map();
  for (let at = 12; at + 8 <= view.byteLength; ) {
    const [stated, left] = [view.getUint32(at + 4, true), view.byteLength - at - 8];
    // A program that writes to a pipe cannot know the size, and states 0 or about 2 GiB or more.
    const isUnknown = tag(at) === "data" && (!stated || stated > 2 ** 31 - 2 ** 17);
    const size = isUnknown ? left : Math.min(stated, left);
    const chunk = new DataView(buffer, at + 8, size);
    chunk.isCutOff = !isUnknown && stated > left;
    if (!chunks.has(tag(at))) chunks.set(tag(at), chunk);
    at += 8 + size + (size % 2);
  }
  return chunks;
}
