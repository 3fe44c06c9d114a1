//! Reads what is sound in a capture, which may still be growing.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use prost::encoding::{self, DecodeContext};

use super::Writer;
use super::assemble::Assembler;
use super::chunk::{self, HEADER_SIZE, Header, PREAMBLE_SIZE, Position, VERSION};
use crate::model::record::{Record, Sink};
use crate::model::recording::Recording;

/// Records with higher tags come from a later release, and are skipped.
const LAST_TAG: u32 = 23;
const SEARCH_WINDOW: usize = 1 << 12;
const CUT_SHORT: &str = "the recording is incomplete: its last second or so was never written";

pub struct Reader {
    file: Arc<File>,
    /// For messages.
    name: String,
    next: Position,
    is_damaged: bool,
    assembler: Assembler,
}

impl Reader {
    /// Reads all that is there now.
    pub fn open(file: Arc<File>, name: &str) -> Result<Self> {
        Self::open_at(file, name, Position::default())
    }

    /// Reads on from a place at which all that held then was stated again.
    pub fn open_at(file: Arc<File>, name: &str, start: Position) -> Result<Self> {
        let mut reader = Self {
            file,
            name: name.to_owned(),
            next: start,
            is_damaged: false,
            assembler: Assembler::new(),
        };
        match chunk::version(&reader.read(0, PREAMBLE_SIZE)?) {
            Some(VERSION) => reader.next.offset = start.offset.max(PREAMBLE_SIZE as u64),
            Some(version @ 2..) => bail!(
                "{name} has format version {version}, and this sampler reads only version \
                {VERSION}; use a newer sampler"
            ),
            _ => bail!("{name} is not a capture; `sampler run` and `sampler attach` write them"),
        }
        reader.read_more()?;
        let state = if reader.is_damaged {
            "damaged"
        } else {
            "incomplete"
        };
        ensure!(
            !reader.assembler.is_empty(),
            "{name} is {state}, and holds nothing sound"
        );
        Ok(reader)
    }

    /// Reads the chunks that have been added.
    pub fn read_more(&mut self) -> Result<()> {
        loop {
            let start = self.read(self.next.offset, SEARCH_WINDOW)?;
            let Some(last) = start.len().checked_sub(HEADER_SIZE) else {
                return Ok(());
            };
            let Some(header) = Header::parse(&start) else {
                let next = (1..=last).find(|&at| Header::parse(&start[at..]).is_some());
                self.next.offset += next.unwrap_or(last + 1) as u64;
                self.note_damage();
                continue;
            };
            let packed = self.read(self.next.offset + HEADER_SIZE as u64, header.packed_size)?;
            if packed.len() < header.packed_size {
                return Ok(());
            }
            self.next.offset += (HEADER_SIZE + packed.len()) as u64;
            if header.number != self.next.chunk {
                self.note_damage();
            }
            // One that comes again would count its samples twice.
            if header.number >= self.next.chunk {
                self.next.chunk = header.number.saturating_add(1);
                if (header.unpack(&packed).and_then(|plain| self.decode(&plain))).is_none() {
                    self.note_damage();
                }
            }
        }
    }

    /// What is wrong with the file, given that nothing is still writing it.
    pub fn warning(&self) -> Option<String> {
        let (name, length) = (&self.name, self.file.metadata().map(|file| file.len()));
        if self.is_damaged {
            Some(format!("{name} is damaged; only its sound parts are shown"))
        } else if !self.assembler.is_ended || length.is_ok_and(|length| length != self.next.offset)
        {
            let lacks = if self.assembler.is_stopped {
                "names"
            } else {
                "its end"
            };
            Some(format!(
                "{name} is incomplete: it lacks {lacks}; what was written is shown"
            ))
        } else {
            None
        }
    }

    /// Lends the recording so far. Names that are added to it are kept.
    pub fn with_recording<T>(&mut self, borrow: impl FnOnce(&mut Recording) -> T) -> T {
        self.assembler.with_recording(borrow)
    }

    /// The recording's id for the module that has this id in the file.
    pub fn module(&self, id: u32) -> Option<u32> {
        self.assembler.module(id)
    }

    pub fn into_recording(self) -> Recording {
        self.assembler.finish()
    }

    /// Adds the recording's names to this capture, or to a copy of it, and so completes it.
    pub fn complete(&mut self, file: Arc<File>) -> io::Result<()> {
        // A torn chunk may be longer than what is written over it.
        file.set_len(self.next.offset)?;
        let mut writer = Writer::resume(file, self.next);
        if !self.assembler.is_stopped && !self.assembler.is_ended {
            writer.write(Record::Warning(CUT_SHORT.to_owned()));
        }
        writer.finish(self.assembler.names_to_write())
    }

    fn decode(&mut self, mut bytes: &[u8]) -> Option<()> {
        while !bytes.is_empty() {
            let (tag, kind) = encoding::decode_key(&mut bytes).ok()?;
            let (mut record, context) = (None, DecodeContext::default());
            match tag {
                ..=LAST_TAG => Record::merge(&mut record, tag, kind, &mut bytes, context).ok()?,
                _ => encoding::skip_field(kind, tag, &mut bytes, context).ok()?,
            }
            record
                .into_iter()
                .for_each(|record| self.assembler.add(record));
        }
        Some(())
    }

    fn note_damage(&mut self) {
        self.is_damaged = true;
        self.assembler.break_off();
    }

    /// Up to `length` bytes.
    fn read(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        let read = || -> io::Result<_> {
            let left = self.file.metadata()?.len().saturating_sub(offset);
            let mut bytes = vec![0; left.min(length as u64) as usize];
            self.file.read_exact_at(&mut bytes, offset).map(|()| bytes)
        };
        read().with_context(|| format!("can't read {}", self.name))
    }
}
