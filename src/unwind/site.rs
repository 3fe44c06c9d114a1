//! What is known about one place in the code. Worked out once, then cached.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use gimli::UnwindContext;
use rustc_hash::FxHashMap;

use super::rule::{Rule, Saved};
use super::space::{AddressSpace, CodeRange, Image, Tables};
use super::{CallSite, ReadCode, machine};
use crate::model::observation::Memory;
use crate::model::record::StackEnd;
use crate::model::registers::Registers;

const MOST_SITES: usize = 1 << 15;
/// Generated code gets overwritten, so what was read from it is kept for only so many walks.
const WALKS_PER_GENERATION: u32 = 100;
/// How far the hand-written code at an ELF entry point may reach.
const ENTRY_CODE: u64 = 256;
const FIRST_CALL: u64 = 32;

/// A frame's place in the code.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub code: &'a CodeRange,
    pub pc: u64,
    /// The pc is a return address, which may lie beyond the end of the calling function.
    pub is_return: bool,
}

impl Place<'_> {
    /// A run-time address inside the instruction that is executing.
    pub fn instruction(&self) -> u64 {
        self.pc.wrapping_sub(self.is_return.into())
    }

    /// The same, as the module numbers it.
    pub fn linked(&self) -> u64 {
        self.instruction().wrapping_sub(self.code.bias)
    }
}

pub struct Site {
    pub plan: Plan,
    /// The link-time range of the function, if a table gives it.
    pub function: Option<Range<u64>>,
    call: OnceLock<CallSite>,
    height: OnceLock<Option<u64>>,
}

/// How to leave a site.
#[derive(Debug, PartialEq)]
pub enum Plan {
    Root,
    /// A table says how.
    Known(Rule),
    /// A Go function that runs its callees on another stack. Only the frame pointer leads back.
    SwitchesStacks,
    /// The same, in one that keeps no frame: the frame pointer is still its caller's.
    LeftStack {
        entry: u64,
    },
    /// A return address that nothing pushed, at the bottom of a coroutine's stack. It is no frame.
    Planted,
    /// No table covers it. The rule, if any, was read from the machine code.
    Guess(Option<Rule>),
    Broken,
}

/// The cache.
#[derive(Default)]
pub struct Sites {
    in_files: FxHashMap<(u64, u64, bool), Arc<Site>>,
    generated: FxHashMap<(u64, u64, bool), Arc<Site>>,
    walks: u32,
    context: Box<UnwindContext<usize>>,
    /// A thread may be waiting for this walk: load no table and read no file.
    pub is_hurried: bool,
}

impl Sites {
    pub fn begin_walk(&mut self) {
        self.walks = (self.walks + 1) % WALKS_PER_GENERATION;
        if self.walks == 0 {
            self.generated.clear();
        }
        if self.in_files.len() > MOST_SITES {
            self.in_files.clear();
        }
    }

    pub fn is_new_thread(
        &self,
        place: Place,
        registers: &Registers,
        memory: &mut dyn Memory,
    ) -> bool {
        let read = &mut code_reader(place, self.is_hurried, memory);
        machine::is_new_thread(registers, place.is_return, read)
    }

    /// Fails with `NotSampled` if a table is missing and there is no time to load it.
    pub fn get(
        &mut self,
        space: &AddressSpace,
        place: Place,
        memory: &mut dyn Memory,
    ) -> Result<Arc<Site>, StackEnd> {
        let image = place.code.image.as_deref();
        let (cache, key) = match image {
            Some(image) => (&mut self.in_files, image.serial),
            None => (&mut self.generated, space.serial),
        };
        let key = (key, place.linked(), place.is_return);
        if let Some(site) = cache.get(&key) {
            return Ok(site.clone());
        }
        let read = &mut code_reader(place, self.is_hurried, memory);
        let (plan, function) = match image {
            Some(image) => {
                let tables = image.tables(!self.is_hurried).ok_or(StackEnd::NotSampled)?;
                plan_in_file(image, tables, place, &mut self.context, read)
            }
            None => (machine::plan_without_table(place, None, read), None),
        };
        let site = Arc::new(Site {
            plan,
            function,
            call: OnceLock::new(),
            height: OnceLock::new(),
        });
        cache.insert(key, site.clone());
        Ok(site)
    }

    /// What precedes the site's pc.
    pub fn call(&self, site: &Site, place: Place, memory: &mut dyn Memory) -> CallSite {
        let read = &mut code_reader(place, self.is_hurried, memory);
        *site
            .call
            .get_or_init(|| machine::call_before(place.pc, read))
    }

    /// How far the frame pointer is above sp at the site, if the function's code fixes that.
    pub fn height(&self, site: &Site, place: Place, memory: &mut dyn Memory) -> Option<u64> {
        *site.height.get_or_init(|| {
            let function = site.function.as_ref()?;
            let moved = |address: u64| address.wrapping_add(place.code.bias);
            let read = &mut code_reader(place, self.is_hurried, memory);
            machine::frame_height(moved(function.start)..moved(function.end), place.pc, read)
        })
    }
}

/// Reads by run-time address. The file is better than the process, which may be gone.
fn code_reader(
    place: Place,
    is_hurried: bool,
    memory: &mut dyn Memory,
) -> impl FnMut(u64, usize) -> Vec<u8> {
    move |address, length| match &place.code.image {
        Some(image) if !is_hurried => {
            let linked = address.wrapping_sub(place.code.bias);
            (image.binary.read_address(linked, length as u64)).unwrap_or_default()
        }
        _ => memory.code(address, length),
    }
}

fn plan_in_file(
    image: &Image,
    tables: &Tables,
    place: Place,
    context: &mut UnwindContext<usize>,
    read: &mut ReadCode,
) -> (Plan, Option<Range<u64>>) {
    let address = place.linked();
    if let Some(plan) = go_plan(tables, place, read) {
        return (plan, None);
    }
    if place.is_return && is_planted(tables, place, context, read) {
        return (Plan::Planted, None);
    }
    let Some(function) = tables.call_frames.find(address) else {
        let (gap, entry) = (tables.call_frames.gap(address), image.binary.entry);
        let in_entry_code = gap.contains(&entry) && address.wrapping_sub(entry) < ENTRY_CODE;
        let plt = image.binary.sections.iter().find(|section| {
            section.name.contains("plt") && address.wrapping_sub(section.address) < section.size
        });
        let plt_start = plt.map(|section| section.address.wrapping_add(place.code.bias));
        return match machine::plan_without_table(place, plt_start, read) {
            Plan::Guess(None) if in_entry_code && entry != 0 => (Plan::Root, None),
            // Its call never returns, and what follows that is another function.
            Plan::Guess(_)
                if in_entry_code
                    && entry != 0
                    && place.is_return
                    && address - entry < FIRST_CALL =>
            {
                (Plan::Root, None)
            }
            plan => (plan, None),
        };
    };
    // An entry point's table may disown its caller only after the first instruction.
    let is_root = address == image.binary.entry
        && Rule::from_table(&function, context, function.range().end.wrapping_sub(1))
            .is_ok_and(|last| last.return_address == Saved::Lost);
    let plan = match Rule::from_table(&function, context, address) {
        _ if is_root => Plan::Root,
        Ok(rule) if rule.return_address == Saved::Lost => Plan::Root,
        // Some of these tables are sketchy, and the kernel's layout is fixed.
        Ok(rule) if rule.is_signal => {
            Plan::Known(machine::signal_rule(place, read).unwrap_or(rule))
        }
        Ok(rule) => Plan::Known(rule),
        Err(_) => Plan::Broken,
    };
    (plan, Some(function.range()))
}

/// Whether a return address follows no call, and leads to code that has no caller.
fn is_planted(
    tables: &Tables,
    place: Place,
    context: &mut UnwindContext<usize>,
    read: &mut ReadCode,
) -> bool {
    let address = place.linked().wrapping_add(1);
    let mut starts_a_root = || {
        let function = tables
            .call_frames
            .find(address)
            .filter(|it| it.range().start == address)?;
        Some(
            Rule::from_table(&function, context, address)
                .ok()?
                .return_address
                == Saved::Lost,
        )
    };
    machine::call_before(place.pc, read) == CallSite::NotACall
        && (starts_a_root() == Some(true) || machine::only_exits(place.pc, read))
}

fn go_plan(tables: &Tables, place: Place, read: &mut ReadCode) -> Option<Plan> {
    /// These leave a goroutine for good, or begin a thread, without saying so in their flags.
    const ROOTS: [&str; 5] = ["goexit", "mstart", "rt0_go", "mcall", "morestack"];
    let go = tables.go.as_ref()?;
    if let Some(rule) = machine::signal_rule(place, read) {
        return Some(Plan::Known(rule));
    }
    let frame = go.frame(place.linked())?;
    let name = go.function_name(place.linked()).unwrap_or_default();
    let name = name.strip_prefix("runtime.").unwrap_or_default();
    // The kernel calls `sigtramp`, so the signal frame is above it whatever its flag says.
    let is_root = frame.is_root && name != "sigtramp" || ROOTS.contains(&name);
    Some(match (is_root, frame.switches_stacks, frame.sp_delta) {
        (true, ..) => Plan::Root,
        (_, true, 0) if place.is_return => Plan::LeftStack {
            entry: frame.entry.wrapping_add(place.code.bias),
        },
        (_, true, 1..) => Plan::SwitchesStacks,
        (.., delta) => Plan::Known(machine::go_rule(delta as i64)),
    })
}
