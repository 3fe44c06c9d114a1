//! Files, lines and inlined calls from Go's function table.

use super::{Field, Function, GoTable, Version};
use crate::binary::Binary;
use crate::binary::bytes::{string_at, u32_at};

const INLINING_PROGRAM: usize = 2;
const INLINING_TREE: usize = 3;
const DEEPEST_INLINING: usize = 100;

/// A place in a Go function.
#[derive(Debug, PartialEq)]
pub struct GoPlace<'a> {
    pub function: &'a str,
    pub file: &'a [u8],
    pub line: u32,
}

impl GoTable {
    /// The machine function at a link-time address, then each one inlined into the one before.
    pub fn places(&self, binary: &Binary, mut address: u64) -> Option<Vec<GoPlace<'_>>> {
        let function = self.function(address)?;
        let mut places = Vec::new();
        while places.len() < DEEPEST_INLINING
            && let Some((name, call_site)) = self.inlined_at(binary, function, address)
        {
            places.push(self.place(function, name, address));
            address = call_site;
        }
        let mut outermost = self.place(function, self.function_name(function.start)?, address);
        // The line would be that of an inlined function whose name can't be had.
        if self.inlining_index(function, address).is_some() {
            (outermost.file, outermost.line) = Default::default();
        }
        places.push(outermost);
        places.reverse();
        Some(places)
    }

    fn place<'a>(&'a self, function: Function, name: &'a str, address: u64) -> GoPlace<'a> {
        let value = |program| self.value_at(function, self.field(function, program)?, address);
        let file = || {
            let unit = self.field(function, Field::Unit)? as usize;
            let entry = self.header.units + 4 * (unit + value(Field::FileProgram)? as usize);
            let offset = u32_at(&self.bytes, entry)? as usize;
            Some(string_at(&self.bytes, self.header.files + offset))
        };
        GoPlace {
            function: name,
            file: file().unwrap_or_default(),
            line: value(Field::LineProgram).unwrap_or(0),
        }
    }

    /// Whether the first entry of the first few inlining trees reads as one.
    pub(super) fn has_sound_inlining(&self, binary: &Binary) -> bool {
        let starts = (0..self.header.function_count.min(2000)).map_while(|index| self.start(index));
        let functions = starts.filter_map(|start| self.function(start));
        let mut checked = functions
            .filter(|&it| self.inlining(it).is_some())
            .take(16)
            .peekable();
        checked.peek().is_some() && checked.all(|it| self.inlined_call(binary, it, 0).is_some())
    }

    /// The innermost function inlined at `address`, and an address that stands for its call.
    fn inlined_at(&self, binary: &Binary, function: Function, address: u64) -> Option<(&str, u64)> {
        let call = self.inlined_call(binary, function, self.inlining_index(function, address)?);
        call.filter(|&(_, call_site)| call_site != address)
    }

    fn inlining_index(&self, function: Function, address: u64) -> Option<u64> {
        self.value_at(function, self.inlining(function)?.0, address)
            .map(u64::from)
    }

    fn inlined_call(&self, binary: &Binary, function: Function, index: u64) -> Option<(&str, u64)> {
        let tree = self.data_start?.checked_add(self.inlining(function)?.1)?;
        let (size, name_at) = match self.header.version {
            Version::Go120 => (16, 4),
            _ => (20, 12),
        };
        let call = binary.read_address(tree.checked_add(index * size)?, size)?;
        let name = u32_at(&call, name_at)?;
        let call_site = function
            .start
            .checked_add(u32_at(&call, name_at + 4)?.into())?;
        // A later Go may move the tree without a new version number: believe only what fits.
        let starts_a_name = self.bytes.get(self.header.names + name as usize - 1) == Some(&0);
        let stays_inside = self.function(call_site)?.start == function.start;
        let fits = starts_a_name && stays_inside;
        Some((self.name(name).filter(|_| fits)?, call_site))
    }

    /// The program that maps addresses to the tree's entries, and the tree's offset.
    fn inlining(&self, function: Function) -> Option<(u32, u64)> {
        let program_count = self.field(function, Field::ProgramCount)? as usize;
        let data_count = usize::from(*self.bytes.get(self.last_word(function) + 3)?);
        if program_count <= INLINING_PROGRAM || data_count <= INLINING_TREE {
            return None;
        }
        let programs = self.last_word(function) + 4;
        let data = (programs + 4 * program_count).next_multiple_of(self.word_size());
        let tree = self.word(data + INLINING_TREE * self.word_size())?;
        let program = u32_at(&self.bytes, programs + 4 * INLINING_PROGRAM)?;
        (program != 0 && tree != u64::from(u32::MAX)).then_some((program, tree))
    }
}
