//! Everything that can name the addresses of one ELF file.

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

use super::demangle::readable;
use super::symbol_table::SymbolTable;
use super::{Answer, bare};
use crate::binary::{Binary, CallFrames, RawSymbols};

pub struct ElfNames {
    binary: Arc<Binary>,
    symbols: SymbolTable,
    call_frames: OnceCell<CallFrames>,
}

impl ElfNames {
    pub fn new(binary: Arc<Binary>) -> Self {
        let tables = [RawSymbols::full(&binary), RawSymbols::dynamic(&binary)];
        Self {
            symbols: SymbolTable::new(tables.into_iter().flatten().collect()),
            call_frames: OnceCell::new(),
            binary,
        }
    }

    pub fn code(&self, address: u64) -> Answer {
        let extent = || self.extent(address);
        let sizeless = || {
            self.symbols
                .sizeless_before(address)
                .filter(|s| s.address >= extent().start)
        };
        match self.symbols.covering(address).or_else(sizeless) {
            Some(found) => Answer::Named(vec![bare(readable(found.name))]),
            None => Answer::Nameless {
                start: extent().start,
            },
        }
    }

    pub fn variable(&self, address: u64) -> Answer {
        let Some(found) = self.symbols.covering(address) else {
            return Answer::Nameless { start: address };
        };
        let name = readable(found.name);
        Answer::Named(vec![bare(match address - found.address {
            0 => name,
            offset => format!("{name}+{offset:#x}"),
        })])
    }

    fn extent(&self, address: u64) -> Range<u64> {
        let frames = self
            .call_frames
            .get_or_init(|| CallFrames::load(&self.binary));
        frames
            .find(address)
            .map_or_else(|| frames.gap(address), |entry| entry.range())
    }
}
