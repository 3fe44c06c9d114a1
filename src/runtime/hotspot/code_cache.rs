//! From a pc to its blob of generated code, and to the methods that are inlined there.

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::methods::{Methods, Stub};
use super::offsets::Offsets;
use super::stream::Stream;
use super::tables::name_at;
use crate::runtime::memory::Reader;
use crate::runtime::segments::{Frame, Function};

const MOST_HEAPS: i32 = 8;
const FREE_SEGMENT: u8 = 0xff;
const MOST_HOPS: usize = 4096;
const DEEPEST_INLINING: usize = 128;
const MOST_SITES: usize = 100_000;

pub struct CodeCache {
    heaps: Vec<Heap>,
    /// By the address of the instruction.
    sites: FxHashMap<u64, (Rc<Site>, u64)>,
    /// Whether a blob with this name is a method's, or else that name as a frame.
    names: FxHashMap<u64, Option<Arc<Stub>>>,
    /// While this stays, no code that has been seen on a stack can have been freed.
    pub epoch: u64,
}

struct Heap {
    range: Range<u64>,
    segment_map: u64,
    segment_bits: u32,
}

/// What is known of one instruction.
pub struct Site {
    blob: u64,
    /// Where the blob has a number that no later one at its address will, and that number.
    pub identity: (u64, i32),
    /// In bytes, with the return address.
    pub frame_size: u64,
    /// From here on the frame has its whole size.
    pub complete_at: u64,
    /// `None` in a stub.
    pub nmethod: Option<Nmethod>,
    /// Innermost first.
    pub functions: Vec<Function>,
}

pub struct Nmethod {
    pub entry: u64,
    /// If the instruction stands for a call that deoptimisation has redirected: where in the frame
    /// its true return address is.
    pub original_pc: Option<u64>,
    /// The method itself, at its start.
    pub method: Function,
}

impl CodeCache {
    pub fn new(at: &Offsets, memory: &mut Reader) -> Option<Self> {
        let list = memory.pointer(at.code_heaps, 0)?;
        let count = memory.int(list, at.growable_length)?.clamp(0, MOST_HEAPS);
        let data = memory.pointer(list, at.growable_data)?;
        let heap = |index| {
            let heap = memory.pointer(data, 8 * index)?;
            let [low, high] = [at.space_low, at.space_high]
                .map(|it| memory.word(heap, at.heap_memory.wrapping_add(it)));
            Some(Heap {
                range: low?..high?,
                segment_map: memory.word(heap, at.heap_segment_map.wrapping_add(at.space_low))?,
                segment_bits: memory.int(heap, at.heap_segment_bits)?.clamp(0, 20) as u32,
            })
        };
        Some(Self {
            heaps: (0..count as u64).map(heap).collect::<Option<_>>()?,
            sites: FxHashMap::default(),
            names: FxHashMap::default(),
            epoch: 0,
        })
    }

    pub fn contains(&self, address: u64) -> bool {
        self.heaps.iter().any(|heap| heap.range.contains(&address))
    }

    pub fn site(
        &mut self,
        at: &Offsets,
        memory: &mut Reader,
        methods: &mut Methods,
        frame: &Frame,
    ) -> Option<Rc<Site>> {
        let key = frame.pc << 1 | u64::from(frame.is_return);
        // An interrupted pc would fit any new code, and a return address only code with a call there.
        if let Some((site, checked_in)) = self.sites.get_mut(&key)
            && (*checked_in == self.epoch && frame.is_return
                || is_used(at, memory, site.blob)
                    && memory.int(site.identity.0, 0) == Some(site.identity.1))
        {
            *checked_in = self.epoch;
            return Some(site.clone());
        }
        if self.sites.len() > MOST_SITES {
            (self.sites, self.names) = Default::default();
        }
        let site = Rc::new(self.read_site(at, memory, methods, frame)?);
        self.sites.insert(key, (site.clone(), self.epoch));
        Some(site)
    }

    /// Each segment's byte in the map says how many to go back, until 0 marks a block's first.
    fn blob(&self, at: &Offsets, memory: &mut Reader, pc: u64) -> Option<u64> {
        let heap = self.heaps.iter().find(|heap| heap.range.contains(&pc))?;
        let mut segment = (pc - heap.range.start) >> heap.segment_bits;
        for _ in 0..MOST_HOPS {
            match memory.byte(heap.segment_map, segment)? {
                0 => break,
                FREE_SEGMENT => return None,
                distance => segment = segment.checked_sub(distance.into())?,
            }
        }
        let blob = (heap.range.start + (segment << heap.segment_bits)).wrapping_add(at.block_size);
        let size = memory.int(blob, at.blob_size)? as u64;
        (is_used(at, memory, blob) && pc.wrapping_sub(blob) < size).then_some(blob)
    }

    fn read_site(
        &mut self,
        at: &Offsets,
        memory: &mut Reader,
        methods: &mut Methods,
        frame: &Frame,
    ) -> Option<Site> {
        let blob = self.blob(at, memory, frame.instruction())?;
        let name = memory.pointer(blob, at.blob_name)?;
        let stub = match self.names.entry(name) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => {
                let text = name_at(memory, blob, at.blob_name)?;
                new.insert((!text.ends_with("nmethod")).then(|| Arc::new(Stub::new(&text))))
                    .clone()
            }
        };
        let blob = &mut Blob {
            at,
            memory,
            address: blob,
        };
        let code = blob.address_in(at.blob_code)?;
        let complete = match at.version {
            25.. => (blob.memory.short(blob.address, at.blob_frame_complete)? as i16).into(),
            _ => blob.int(at.blob_frame_complete)?,
        };
        let identity = if stub.is_some() {
            at.blob_size
        } else {
            at.nmethod_id
        };
        let (nmethod, functions) = match stub {
            Some(stub) => (None, vec![(stub as _, 0)]),
            None => {
                let nmethod = blob.nmethod(methods, code, frame)?;
                let inlined = blob.scopes(methods, frame.instruction().checked_sub(code)?);
                let functions = inlined.unwrap_or_else(|| vec![nmethod.method.clone()]);
                (Some(nmethod), functions)
            }
        };
        Some(Site {
            blob: blob.address,
            identity: (
                blob.address.wrapping_add(identity),
                blob.int(identity)? as i32,
            ),
            frame_size: 8 * blob.int(at.blob_frame_size)?.max(0) as u64,
            complete_at: u64::try_from(complete).map_or(u64::MAX, |it| code.wrapping_add(it)),
            nmethod,
            functions,
        })
    }
}

fn is_used(at: &Offsets, memory: &mut Reader, blob: u64) -> bool {
    memory.byte(blob.wrapping_sub(at.block_size), at.block_used) == Some(1)
}

struct Blob<'a, 'm> {
    at: &'a Offsets,
    memory: &'a mut Reader<'m>,
    address: u64,
}

impl Blob<'_, '_> {
    fn int(&mut self, field: u64) -> Option<i64> {
        self.memory.int(self.address, field).map(i64::from)
    }

    /// Of a field that 25 has made an offset from the blob.
    fn address_in(&mut self, field: u64) -> Option<u64> {
        match self.at.version {
            25.. => Some(self.address.wrapping_add_signed(self.int(field)?)),
            _ => self.memory.word(self.address, field),
        }
    }

    /// Of an offset into the blob, or into a part that 25 keeps elsewhere.
    fn address_in_part(&mut self, part: u64, field: u64) -> Option<u64> {
        let start = match self.at.version {
            25.. => self.memory.pointer(self.address, part)?,
            _ => self.address,
        };
        Some(start.wrapping_add_signed(self.int(field)?))
    }

    fn nmethod(&mut self, methods: &mut Methods, code: u64, frame: &Frame) -> Option<Nmethod> {
        let at = self.at;
        let method = self.memory.pointer(self.address, at.nmethod_method)?;
        let handlers = [at.nmethod_deopt, at.nmethod_handle_deopt].map(|it| self.address_in(it));
        let original_pc = self.int(at.nmethod_original_pc)? as u64;
        Some(Nmethod {
            entry: match at.version {
                25.. => {
                    code.wrapping_add(self.memory.short(self.address, at.nmethod_entry)?.into())
                }
                _ => self.memory.word(self.address, at.nmethod_entry)?,
            },
            original_pc: handlers.contains(&Some(frame.pc)).then_some(original_pc),
            method: (methods.get(at, self.memory, method)?, -1),
        })
    }

    /// The methods at the first call or safepoint after `offset`, innermost first. Nothing is kept for
    /// the instructions between those.
    fn scopes(&mut self, methods: &mut Methods, offset: u64) -> Option<Vec<Function>> {
        let at = self.at;
        let [first, end] = [at.nmethod_pcs, at.nmethod_pcs_end]
            .map(|it| self.address_in_part(at.nmethod_immutable, it));
        let (first, count) = (first?, end?.checked_sub(first?)?.checked_div(at.pc_size)?);
        let (mut low, mut high) = (0, count);
        while low < high {
            let middle = low.midpoint(high);
            let found = self
                .memory
                .int(first.wrapping_add(middle * at.pc_size), at.pc_offset)?;
            (low, high) = if i64::from(found) <= offset as i64 {
                (middle + 1, high)
            } else {
                (low, middle)
            };
        }
        (low < count).then_some(())?;
        let mut scope = self
            .memory
            .int(first.wrapping_add(low * at.pc_size), at.pc_scope)? as u32;
        let scopes = match at.version {
            25.. => self.address_in_part(at.nmethod_immutable, at.nmethod_scopes)?,
            _ => self.memory.word(self.address, at.nmethod_scopes)?,
        };
        let metadata = self.address_in_part(at.blob_mutable, at.nmethod_metadata)?;
        let mut functions = Vec::new();
        while scope != 0 && functions.len() < DEEPEST_INLINING {
            let bytes = (u64::from(scope)..).map_while(|it| self.memory.byte(scopes, it));
            let mut stream = Stream::new(at.version, bytes);
            let [caller, method, index] = [(); 3].map(|()| stream.number());
            let method = self
                .memory
                .pointer(metadata, 8 * u64::from(method?.checked_sub(1)?))?;
            functions.push((
                methods.get(at, self.memory, method)? as _,
                i64::from(index?) - 1,
            ));
            scope = caller?;
        }
        Some(functions).filter(|it| !it.is_empty() && scope == 0)
    }
}
