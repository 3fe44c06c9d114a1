//! Names the stubs through which a file calls into other files.

use object::LittleEndian as LE;
use rustc_hash::FxHashMap;

use crate::binary::bytes::u32_at;
use crate::binary::{Binary, RawSymbols, relocations};

const SECTIONS: [&str; 4] = [".plt", ".plt.sec", ".plt.got", ".iplt"];
const IRELATIVE_ON_X86_64: u64 = 37;
const IRELATIVE_ON_AARCH64: u64 = 1032;

/// What a file's table of pointers to functions will hold.
pub struct Plt {
    symbols: RawSymbols,
    /// The address of the slot for each of the first relocations, by which lazy stubs ask.
    slots: Vec<u64>,
    targets: FxHashMap<u64, Slot>,
}

#[derive(Clone, Copy)]
enum Slot {
    Symbol(usize),
    Resolver(u64),
}

/// Where a stub leads.
pub enum Callee<'a> {
    Imported(&'a [u8]),
    /// To one of the file's own functions, chosen by the resolver at this address.
    ChosenBy(u64),
}

enum Stub {
    JumpsThrough(u64),
    AsksFor(u32),
}

impl Plt {
    /// Whether a stub may be at `address`. Without section headers, one may be anywhere.
    pub fn may_hold(binary: &Binary, address: u64) -> bool {
        let mut sections = SECTIONS.iter().filter_map(|name| binary.section(name));
        binary.sections.is_empty() || sections.any(|s| address.wrapping_sub(s.address) < s.size)
    }

    pub fn load(binary: &Binary) -> Self {
        let (mut slots, mut targets) = (Vec::new(), FxHashMap::default());
        for entry in relocations(binary) {
            let target = match entry.r_info.get(LE) {
                IRELATIVE_ON_X86_64 | IRELATIVE_ON_AARCH64 => {
                    Slot::Resolver(entry.r_addend.get(LE) as u64)
                }
                info if info >> 32 != 0 => Slot::Symbol((info >> 32) as usize),
                _ => continue,
            };
            slots.push(entry.r_offset.get(LE));
            targets.insert(entry.r_offset.get(LE), target);
        }
        Self {
            symbols: RawSymbols::dynamic(binary).unwrap_or_default(),
            slots,
            targets,
        }
    }

    /// Decodes the stub that holds `address`. Linkers order stubs as they like.
    pub fn callee(&self, binary: &Binary, address: u64) -> Option<Callee<'_>> {
        let stub = match binary.is_aarch64 {
            true => aarch64_stub(binary, address),
            false => [8, 16].into_iter().find_map(|size| {
                let start = address / size * size;
                x86_64_stub(&binary.read_address(start, 16)?, start)
            }),
        };
        let slot = match stub? {
            Stub::JumpsThrough(slot) => slot,
            Stub::AsksFor(index) => *self.slots.get(index as usize)?,
        };
        Some(match *self.targets.get(&slot)? {
            Slot::Resolver(address) => Callee::ChosenBy(address),
            Slot::Symbol(at) => Callee::Imported(self.symbols.name(self.symbols.entries.get(at)?)),
        })
    }
}

fn x86_64_stub(code: &[u8], start: u64) -> Option<Stub> {
    const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
    let mut rest = code;
    if let Some(after) = code.strip_prefix(&ENDBR64) {
        if let [0x68, index @ ..] = after {
            return Some(Stub::AsksFor(u32_at(index, 0)?));
        }
        rest = after;
    }
    // mold begins with `mov $index, %r11d`; `bnd` may prefix the jump.
    if let [0x41, 0xbb, _, _, _, _, after @ ..] | [0xf2, after @ ..] = rest {
        rest = after;
    }
    let operand = rest.strip_prefix(&[0xff, 0x25])?;
    let end = start.checked_add((code.len() - operand.len() + 4) as u64)?;
    let distance = u32_at(operand, 0)? as i32;
    Some(Stub::JumpsThrough(end.wrapping_add_signed(distance.into())))
}

/// A stub is `[bti c]; adrp x16, page; ldr x17, [x16, offset]; ...; br x17`.
fn aarch64_stub(binary: &Binary, address: u64) -> Option<Stub> {
    const BTI_C: u32 = 0xd503_245f;
    const BR_X17: u32 = 0xd61f_0220;
    let instruction = |at: u64| u32_at(&binary.read_address(at, 4)?, 0);
    let address = address / 4 * 4;
    let is_adrp = |at: &u64| instruction(*at).is_some_and(|i| i & 0x9f00_001f == 0x9000_0010);
    let start = match instruction(address)? {
        BTI_C => address.checked_add(4).filter(is_adrp)?,
        _ => (0..5)
            .map_while(|back| address.checked_sub(4 * back))
            .take_while(|&at| at == address || instruction(at) != Some(BR_X17))
            .find(is_adrp)?,
    };
    let adrp = instruction(start)?;
    let load = instruction(start.checked_add(4)?).filter(|i| i & 0xffc0_03ff == 0xf940_0211)?;
    let pages = ((adrp >> 5 & 0x7_ffff) << 13 | (adrp >> 29 & 3) << 11) as i32 >> 11;
    let page = (start & !0xfff).wrapping_add_signed(i64::from(pages) << 12);
    let offset = u64::from(load >> 10 & 0xfff) * 8;
    Some(Stub::JumpsThrough(page.wrapping_add(offset)))
}
