//! The framing of the file: its preamble, and checksummed chunks.

const MAGIC: &[u8; 8] = b"\x89SAMPLER";
const MARKER: &[u8; 4] = b"\xffCHK";

pub const VERSION: u32 = 1;
pub const PREAMBLE_SIZE: usize = 12;
pub const HEADER_SIZE: usize = 24;
/// Neither the packed nor the plain size of a chunk may exceed this.
pub const LARGEST_CHUNK: usize = 16 << 20;

pub fn preamble() -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes()].concat()
}

/// Whether a file that starts so is a capture.
pub fn has_magic(start: &[u8]) -> bool {
    start.starts_with(MAGIC)
}

pub fn version(preamble: &[u8]) -> Option<u32> {
    let bytes = preamble.strip_prefix(MAGIC)?.first_chunk()?;
    Some(u32::from_le_bytes(*bytes))
}

/// A header whose own checksum holds.
pub struct Header {
    pub number: u32,
    pub packed_size: usize,
    plain_size: usize,
    checksum: u32,
}

/// A whole chunk.
pub fn pack(number: u32, plain: &[u8]) -> Vec<u8> {
    let packed = lz4_flex::compress(plain);
    let mut chunk = MARKER.to_vec();
    let sizes = [packed.len() as u32, plain.len() as u32];
    for field in [number, sizes[0], sizes[1], crc32fast::hash(&packed)] {
        chunk.extend(field.to_le_bytes());
    }
    chunk.extend(crc32fast::hash(&chunk).to_le_bytes());
    chunk.extend(packed);
    chunk
}

impl Header {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let fields: &[[u8; 4]; 5] = bytes.strip_prefix(MARKER)?.as_chunks().0.first_chunk()?;
        let [number, packed_size, plain_size, checksum, own] = fields.map(u32::from_le_bytes);
        let is_sound = own == crc32fast::hash(&bytes[..HEADER_SIZE - 4]);
        (is_sound && packed_size.max(plain_size) as usize <= LARGEST_CHUNK).then_some(Self {
            number,
            packed_size: packed_size as usize,
            plain_size: plain_size as usize,
            checksum,
        })
    }

    pub fn unpack(&self, packed: &[u8]) -> Option<Vec<u8>> {
        // LZ4 can't shrink anything more than 255 times.
        let is_sound = crc32fast::hash(packed) == self.checksum;
        (is_sound && self.plain_size <= packed.len() * 255)
            .then(|| lz4_flex::decompress(packed, self.plain_size).ok())?
    }
}

/// A place between two chunks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Position {
    pub(super) offset: u64,
    /// The number of the next.
    pub(super) chunk: u32,
}
