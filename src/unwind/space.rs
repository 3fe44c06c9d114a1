//! Where code is, and the tables that describe it.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use crate::binary::{Binary, CallFrames, GoTable};
use crate::model::runtime::CodeKind;

const SMALLEST_BUILTINS: u64 = 512 << 10;

/// A file and its unwind tables, shared by every process that maps it.
pub struct Image {
    pub binary: Arc<Binary>,
    pub(super) serial: u64,
    tables: OnceLock<Tables>,
}

pub(super) struct Tables {
    pub call_frames: CallFrames,
    pub go: Option<GoTable>,
    /// If the file is V8's: the code that was generated when it was built, which has no tables.
    builtins: Range<u64>,
}

/// An executable mapping.
#[derive(Clone)]
pub struct CodeRange {
    pub range: Range<u64>,
    /// What has been added to the module's own addresses.
    pub bias: u64,
    /// `None` for generated code and for a file that can't be read.
    pub image: Option<Arc<Image>>,
    /// The file is that of an interpreter or a virtual machine.
    pub is_runtime: bool,
}

/// The code of one process at one time.
pub struct AddressSpace {
    ranges: Vec<CodeRange>,
    pub(super) serial: u64,
    /// Its stacks are walked beyond the usual depth.
    pub has_runtime: bool,
    /// Its generated code keeps only a few registers on the stack.
    pub has_bare_frames: bool,
}

/// Names a cache's entries without keeping what they came from alive.
fn next_serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

impl Image {
    pub fn new(binary: Arc<Binary>) -> Self {
        Self {
            binary,
            serial: next_serial(),
            tables: OnceLock::new(),
        }
    }

    pub fn load_tables(&self) {
        self.tables(true);
    }

    /// The first address of the Go function that holds a link-time address.
    pub(super) fn go_entry(&self, address: u64) -> Option<u64> {
        Some(self.tables(false)?.go.as_ref()?.frame(address)?.entry)
    }

    /// `None` if they aren't loaded and may not be now.
    pub(super) fn tables(&self, may_load: bool) -> Option<&Tables> {
        let load = || {
            let call_frames = CallFrames::load(&self.binary);
            Tables {
                builtins: call_frames.large_gap(SMALLEST_BUILTINS).unwrap_or(0..0),
                call_frames,
                go: GoTable::load(&self.binary),
            }
        };
        match may_load {
            true => Some(self.tables.get_or_init(load)),
            false => self.tables.get(),
        }
    }
}

impl AddressSpace {
    /// The ranges must be in order and must not overlap.
    pub fn new(ranges: Vec<CodeRange>) -> Self {
        let serial = next_serial();
        Self {
            ranges,
            serial,
            has_runtime: false,
            has_bare_frames: false,
        }
    }

    pub fn ranges(&self) -> &[CodeRange] {
        &self.ranges
    }

    /// The index of the range that holds an address.
    pub fn position(&self, address: u64) -> Option<usize> {
        let at = (self.ranges).partition_point(|code| code.range.end <= address);
        self.ranges.get(at)?.range.contains(&address).then_some(at)
    }

    pub fn kind_at(&self, address: u64) -> CodeKind {
        match self.find(address).map(|code| &code.image) {
            Some(Some(_)) => CodeKind::InFile,
            Some(None) => CodeKind::Anonymous,
            None => CodeKind::Unmapped,
        }
    }

    /// Whether a runtime has generated the code. `None` if that can't be told without loading a table.
    pub fn is_generated(&self, address: u64, may_load: bool) -> Option<bool> {
        let Some((code, Some(image))) = self.find(address).map(|it| (it, &it.image)) else {
            return Some(true);
        };
        let builtins = &image.tables(may_load)?.builtins;
        Some(code.is_runtime && builtins.contains(&address.wrapping_sub(code.bias)))
    }

    pub(super) fn find(&self, address: u64) -> Option<&CodeRange> {
        self.ranges.get(self.position(address)?)
    }
}
