//! Compressed sections, inflated within a bound.

use std::io::Read;

/// No section is read or decompressed beyond this size.
pub const LARGEST_SECTION: u64 = 4 << 30;
/// Real debug information shrinks about fivefold; far more than that is a bomb.
const LARGEST_RATIO: u64 = 100;
const ALWAYS_ALLOWED: u64 = 16 << 20;

/// Inflates an `SHF_COMPRESSED` section, header included.
pub fn inflate_section(bytes: &[u8]) -> Option<Vec<u8>> {
    let (header, body) = bytes.split_first_chunk::<24>()?;
    let size = u64::from_le_bytes(*header[8..].first_chunk()?);
    match u32::from_le_bytes(*header.first_chunk()?) {
        1 => inflate(flate2::read::ZlibDecoder::new(body), body, size),
        2 => inflate(ZstdFrames::new(body), body, size),
        _ => None,
    }
}

/// Inflates a `.zdebug_*` section.
pub fn inflate_gnu(bytes: &[u8]) -> Option<Vec<u8>> {
    let (size, body) = bytes.strip_prefix(b"ZLIB")?.split_first_chunk()?;
    let size = u64::from_be_bytes(*size);
    inflate(flate2::read::ZlibDecoder::new(body), body, size)
}

/// Inflates an xz stream, which doesn't state its size in advance.
pub fn inflate_xz(compressed: &[u8]) -> Option<Vec<u8>> {
    const LARGEST_DICTIONARY_KB: u32 = 128 << 10;
    let decoder = lzma_rust2::XzReader::new_mem_limit(compressed, false, LARGEST_DICTIONARY_KB);
    let mut bounded = decoder.take(limit(compressed));
    let mut bytes = Vec::new();
    bounded.read_to_end(&mut bytes).ok()?;
    (bounded.limit() > 0).then_some(bytes)
}

/// The most that `compressed` may inflate to.
fn limit(compressed: &[u8]) -> u64 {
    (compressed.len() as u64 * LARGEST_RATIO).clamp(ALWAYS_ALLOWED, LARGEST_SECTION)
}

fn inflate(decoder: impl Read, compressed: &[u8], size: u64) -> Option<Vec<u8>> {
    if size > limit(compressed) {
        return None;
    }
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(size as usize).ok()?;
    decoder.take(size).read_to_end(&mut bytes).ok()?;
    (bytes.len() as u64 == size).then_some(bytes)
}

/// Reads concatenated zstd frames, which linkers write when they compress in parallel.
struct ZstdFrames<'a> {
    frame: Option<ruzstd::decoding::StreamingDecoder<&'a [u8], ruzstd::decoding::FrameDecoder>>,
}

impl<'a> ZstdFrames<'a> {
    fn new(bytes: &'a [u8]) -> Self {
        let frame = ruzstd::decoding::StreamingDecoder::new(bytes).ok();
        Self { frame }
    }
}

impl Read for ZstdFrames<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        while let Some(frame) = &mut self.frame {
            match frame.read(buffer)? {
                0 if !buffer.is_empty() => *self = Self::new(frame.get_ref()),
                read => return Ok(read),
            }
        }
        Ok(0)
    }
}
