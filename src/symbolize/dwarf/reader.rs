//! The bytes of a DWARF section, as gimli reads them.

use std::borrow::Cow;
use std::cell::Cell;
use std::sync::Arc;

use gimli::{Error, LittleEndian, Reader, ReaderOffsetId, Result};

/// Well within the 2 MiB that a thread has.
const STACK_ALLOWANCE: usize = 768 << 10;

thread_local! {
    static STACK_FLOOR: Cell<usize> = const { Cell::new(0) };
}

/// Runs `parse` so that reads fail before the stack overflows: addr2line recurses as deeply as a
/// file nests its inlined functions, with no limit of its own.
pub fn within_stack_allowance<T>(parse: impl FnOnce() -> T) -> T {
    let outer = STACK_FLOOR.replace(stack_position().saturating_sub(STACK_ALLOWANCE));
    let result = parse();
    STACK_FLOOR.set(outer);
    result
}

fn stack_position() -> usize {
    let local = 0_u8;
    (&raw const local).addr()
}

/// Part of a shared buffer.
#[derive(Clone, Debug, Default)]
pub struct Bytes {
    buffer: Arc<Vec<u8>>,
    start: usize,
    end: usize,
}

impl Bytes {
    pub fn new(buffer: Vec<u8>) -> Self {
        Self {
            start: 0,
            end: buffer.len(),
            buffer: Arc::new(buffer),
        }
    }

    #[inline]
    pub fn as_slice(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    /// The position `length` bytes on.
    #[inline]
    fn after(&self, length: usize) -> Result<usize> {
        match length <= self.len() {
            true => Ok(self.start + length),
            false => Err(Error::UnexpectedEof(self.offset_id())),
        }
    }
}

impl Reader for Bytes {
    type Endian = LittleEndian;
    type Offset = usize;

    fn endian(&self) -> LittleEndian {
        LittleEndian
    }

    #[inline]
    fn len(&self) -> usize {
        self.end - self.start
    }

    fn empty(&mut self) {
        self.end = self.start;
    }

    fn truncate(&mut self, length: usize) -> Result<()> {
        self.end = self.after(length)?;
        Ok(())
    }

    fn offset_from(&self, base: &Self) -> usize {
        self.start.wrapping_sub(base.start)
    }

    fn offset_id(&self) -> ReaderOffsetId {
        ReaderOffsetId(self.as_slice().as_ptr().addr() as u64)
    }

    fn lookup_offset_id(&self, id: ReaderOffsetId) -> Option<usize> {
        let offset = id.0.checked_sub(self.offset_id().0)? as usize;
        (offset <= self.len()).then_some(offset)
    }

    fn find(&self, byte: u8) -> Result<usize> {
        let position = self.as_slice().iter().position(|&other| other == byte);
        position.ok_or_else(|| Error::UnexpectedEof(self.offset_id()))
    }

    #[inline]
    fn skip(&mut self, length: usize) -> Result<()> {
        self.start = self.after(length)?;
        Ok(())
    }

    fn split(&mut self, length: usize) -> Result<Self> {
        let mut first = self.clone();
        first.truncate(length)?;
        self.start = first.end;
        Ok(first)
    }

    fn to_slice(&self) -> Result<Cow<'_, [u8]>> {
        Ok(self.as_slice().into())
    }

    fn to_string(&self) -> Result<Cow<'_, str>> {
        let text = str::from_utf8(self.as_slice());
        text.map(Cow::from).map_err(|_| Error::BadUtf8)
    }

    fn to_string_lossy(&self) -> Result<Cow<'_, str>> {
        Ok(String::from_utf8_lossy(self.as_slice()))
    }

    #[inline]
    fn read_slice(&mut self, buffer: &mut [u8]) -> Result<()> {
        let end = self.after(buffer.len())?;
        buffer.copy_from_slice(&self.buffer[self.start..end]);
        self.start = end;
        Ok(())
    }

    /// Every entry begins with such a number, so this is where to look at the stack.
    #[inline]
    fn read_uleb128(&mut self) -> Result<u64> {
        match stack_position() < STACK_FLOOR.get() {
            true => Err(Error::StackFull),
            false => gimli::leb128::read::unsigned(self),
        }
    }
}
