//! Walks one stack.

mod goroutine;
mod guess;

use std::ops::Range;

use super::frame_pointer::FramePointerStep;
use super::rule::{Rule, Saved};
use super::site::{Place, Plan, Site, Sites};
use super::space::AddressSpace;
use super::{CallSite, Method, machine};
use crate::arch::{FP, SP};
use crate::model::observation::Memory;
use crate::model::record::StackEnd;
use crate::model::registers::Registers;
use crate::model::runtime::{MOST_FRAMES, Position, Segment};
use crate::model::{MEASURED_DEPTH, MOST_DEPTH};

/// A stack may change to other memory so often: for signals, coroutines, grown segments.
const MOST_HOPS: usize = 256;
/// An interpreter may take several native frames for each of its own.
const DEPTH_WITH_RUNTIME: usize = 8 * MOST_FRAMES;

/// Unwinds the stacks of any number of processes, and caches what it learns about their code.
pub struct Walker {
    method: Method,
    max_depth: usize,
    sites: Sites,
    frame_pointer: FramePointerStep,
}

/// A stack.
#[derive(Debug, PartialEq)]
pub struct Walk {
    /// Run-time addresses inside the executing instructions, innermost first.
    pub frames: Vec<u64>,
    /// For each frame, its part of the stack. Empty where that is unknown.
    pub extents: Vec<Range<u64>>,
    pub end: StackEnd,
    /// The root's sp, if the walk went straight up to it.
    pub top: Option<u64>,
    /// The last address that was taken for code and lay in no mapping; 0 if there was none.
    pub unmapped: u64,
}

/// The frame that a walk has come to.
#[derive(Clone, Copy)]
struct Cursor {
    registers: Registers,
    is_return: bool,
    /// False after a blind step, whose callee may have kept anything above its return address.
    sp_is_exact: bool,
    /// A frame pointer was deduced on the way here.
    is_deduced: bool,
}

/// What a walk has passed.
#[derive(Default)]
struct Trail {
    frames: Vec<u64>,
    extents: Vec<Range<u64>>,
    /// Each sp that it has stepped down to.
    hops: Vec<Option<u64>>,
}

struct Target<'a> {
    space: &'a AddressSpace,
    memory: &'a mut dyn Memory,
    unmapped: u64,
}

impl Walker {
    pub fn new(method: Method, max_depth: usize) -> Self {
        Self {
            method,
            max_depth,
            sites: Sites::default(),
            frame_pointer: FramePointerStep::default(),
        }
    }

    /// Touches no file. A walk that would need to ends in `NotSampled`.
    pub fn hurried(mut self) -> Self {
        self.sites.is_hurried = true;
        self
    }

    /// `segments` stand for the stretches of generated code that it comes to, in turn.
    pub fn walk(
        &mut self,
        space: &AddressSpace,
        registers: &Registers,
        segments: &[Segment],
        memory: &mut dyn Memory,
    ) -> Walk {
        self.sites.begin_walk();
        let (target, mut trail) = (&mut Target::new(space, memory), Trail::default());
        let (mut frame, mut first_error) = (Cursor::at(*registers), None);
        let mut segments = segments.iter();
        let end = loop {
            let segment = segments.next();
            let arrival = self.walk_native(target, &mut frame, segment.is_some(), &mut trail);
            let Some(segment) =
                segment.filter(|_| !matches!(arrival, Err(StackEnd::NotSampled | StackEnd::Root)))
            else {
                break arrival.err().unwrap_or(StackEnd::Root);
            };
            // The runtime's frames are kept even if the way to them is lost.
            first_error = first_error.or(arrival.err());
            for &(address, sp) in &segment.frames {
                trail.frames.push(address);
                trail.extents.push(sp..sp.saturating_add(1));
            }
            frame = match segment.caller {
                Ok(registers) => Cursor::after_generated(registers),
                Err(end) => break end,
            };
        };
        let is_straight = end == StackEnd::Root && trail.hops.is_empty();
        Walk {
            frames: trail.frames,
            extents: trail.extents,
            end: first_error.unwrap_or(end),
            top: frame.registers.get(SP).filter(|_| is_straight),
            unmapped: target.unmapped,
        }
    }

    /// How many frames a stack has, far beyond the limit. In a hurry it may be fewer.
    pub fn depth(
        &mut self,
        space: &AddressSpace,
        registers: &Registers,
        memory: &mut dyn Memory,
    ) -> u32 {
        let usual = self.max_depth;
        self.max_depth = match self.sites.is_hurried {
            true => (MEASURED_DEPTH as usize).max(2 * usual),
            false => MOST_DEPTH as usize,
        };
        let walk = self.walk(space, registers, &[], memory);
        self.max_depth = usual;
        walk.frames.len() as u32
    }

    /// Walks out to the first frame in code that a runtime has generated.
    pub fn find_generated(
        &mut self,
        space: &AddressSpace,
        from: Position,
        memory: &mut dyn Memory,
    ) -> Result<Position, StackEnd> {
        let mut frame = match from.is_return {
            true => Cursor::after_generated(from.registers),
            false => Cursor::at(from.registers),
        };
        self.walk_native(
            &mut Target::new(space, memory),
            &mut frame,
            true,
            &mut Trail::default(),
        )?;
        let Cursor {
            registers,
            is_return,
            ..
        } = frame;
        Ok(Position {
            registers,
            is_return,
        })
    }

    /// Succeeds only by coming to generated code, if it is to stop there.
    fn walk_native(
        &mut self,
        target: &mut Target,
        frame: &mut Cursor,
        stops_at_generated: bool,
        trail: &mut Trail,
    ) -> Result<(), StackEnd> {
        let Trail {
            frames,
            extents,
            hops,
        } = trail;
        let runtime_depth = if target.space.has_runtime {
            DEPTH_WITH_RUNTIME
        } else {
            0
        };
        let mut certain_length = frames.len();
        let end = loop {
            if stops_at_generated
                && target
                    .space
                    .is_generated(frame.instruction(), !self.sites.is_hurried)
                    .ok_or(StackEnd::NotSampled)?
            {
                return Ok(());
            }
            let step = self.step(target, frame, frames);
            if !frame.is_deduced {
                certain_length = frames.len();
            }
            let (sp, caller_sp) = (
                frame.registers.get(SP),
                step.ok().and_then(|it| it.registers.get(SP)),
            );
            extents.resize(
                frames.len(),
                sp.zip(caller_sp).map_or(0..0, |(sp, end)| sp..end),
            );
            let caller = match step {
                Ok(_) if frames.len() >= self.max_depth.max(runtime_depth) => {
                    break StackEnd::Truncated;
                }
                Ok(caller) => caller,
                Err(end) => break end,
            };
            // A leaf on arm64 has no frame at all.
            if caller_sp < sp || caller_sp == sp && frame.is_return {
                if hops.contains(&caller_sp) || hops.len() == MOST_HOPS {
                    break StackEnd::Loop;
                }
                hops.push(caller_sp);
            }
            *frame = caller;
        };
        let may_be_wrong = end.error().is_some()
            && !matches!(end, StackEnd::NotSampled | StackEnd::StackNotCopied);
        if frame.is_deduced && may_be_wrong {
            frames.truncate(certain_length);
            extents.truncate(certain_length);
            return Err(StackEnd::UnknownRegister);
        }
        Err(end)
    }

    /// Whether the stack's bytes alone vouch for the walk's functions. On arm64 a leaf's caller
    /// is named only by a register, unless that caller was itself called directly.
    pub fn stack_vouches_for(
        &mut self,
        space: &AddressSpace,
        walk: &Walk,
        memory: &mut dyn Memory,
    ) -> bool {
        let mut site_of = |depth: usize| {
            let (at, is_return) = (*walk.frames.get(depth)?, depth > 0);
            let place = Place {
                code: space.find(at)?,
                pc: at.wrapping_add(is_return.into()),
                is_return,
            };
            Some((self.sites.get(space, place, memory).ok()?, place))
        };
        let is_leaf = site_of(0).is_some_and(|(site, _)| match &site.plan {
            Plan::Known(rule) | Plan::Guess(Some(rule)) => {
                matches!(rule.return_address, Saved::In(_))
            }
            _ => false,
        });
        !is_leaf
            || site_of(2).is_some_and(|(site, place)| {
                matches!(self.sites.call(&site, place, memory), CallSite::Direct(_))
            })
    }

    /// Adds the frame to `frames` and finds its caller.
    fn step(
        &mut self,
        target: &mut Target,
        frame: &Cursor,
        frames: &mut Vec<u64>,
    ) -> Result<Cursor, StackEnd> {
        let place = match target.place(frame) {
            Some(place) => place,
            // A runtime begins a fiber's stack with a null return address.
            None if frame.registers.pc == 0
                && frame.is_return
                && frames
                    .last()
                    .and_then(|&it| target.space.find(it))
                    .is_some_and(|it| it.is_runtime) =>
            {
                return Err(StackEnd::Root);
            }
            // YJIT's pages can't be executed while it writes to them.
            None if frame.is_return && target.space.has_bare_frames => {
                let caller = self.leave_bare_frame(target, frame)?;
                frames.extend(caller.map(|_| frame.instruction()));
                return caller.ok_or(StackEnd::BadReturnAddress);
            }
            None if frame.is_return => return Err(StackEnd::BadReturnAddress),
            None => return Err(StackEnd::UnknownCode),
        };
        let site = self.sites.get(target.space, place, target.memory)?;
        if site.plan == Plan::Planted {
            return Err(StackEnd::Root);
        }
        // Nothing has called a signal trampoline: the kernel pushed its first address.
        let is_trampoline = matches!(&site.plan, Plan::Known(rule) if rule.is_signal);
        frames.push(match is_trampoline {
            true => place.pc,
            false => place.instruction(),
        });
        let is_blind = self.method == Method::FramePointer && !is_trampoline;
        if is_blind
            && site.plan != Plan::Root
            && let Ok(caller) = self.follow_frame_pointer(target, frame)
        {
            return Ok(caller);
        }
        match &site.plan {
            Plan::Root | Plan::Planted => Err(StackEnd::Root),
            Plan::Known(rule)
                if rule.needs_frame_pointer() && frame.registers.get(FP).is_none() =>
            {
                self.deduce_frame_pointer(target, frame, place, &site, rule)
            }
            Plan::Known(rule) if !frame.sp_is_exact => {
                let mut exact = *frame;
                if let Some(sp) = machine::sp_after_blind_step(rule, &frame.registers) {
                    exact.registers.set(SP, Some(sp));
                }
                exact.step(rule, target.memory)
            }
            Plan::Known(rule) => frame.step(rule, target.memory),
            Plan::Broken => Err(StackEnd::BadUnwindInfo),
            _ if self.method == Method::Tables => Err(StackEnd::NoUnwindInfo),
            Plan::SwitchesStacks => self.follow_frame_pointer(target, frame),
            Plan::LeftStack { entry } => self.return_to_goroutine(target, frame, *entry),
            Plan::Guess(_)
                if self
                    .sites
                    .is_new_thread(place, &frame.registers, target.memory) =>
            {
                Err(StackEnd::Root)
            }
            Plan::Guess(rule) if target.space.has_bare_frames && place.code.image.is_none() => {
                let caller = self.leave_bare_frame(target, frame)?;
                caller.map_or_else(|| self.guess(target, frame, rule.as_ref()), Ok)
            }
            Plan::Guess(rule) => (self.guess(target, frame, rule.as_ref()))
                .or_else(|end| self.find_root_above(target, frame)?.ok_or(end)),
        }
    }

    /// For a frame that is known to have a frame pointer. `/proc` doesn't give that register.
    fn deduce_frame_pointer(
        &mut self,
        target: &mut Target,
        frame: &Cursor,
        place: Place,
        site: &Site,
        rule: &Rule,
    ) -> Result<Cursor, StackEnd> {
        let sp = frame.registers.get(SP).filter(|_| frame.sp_is_exact);
        let height = self.sites.height(site, place, target.memory);
        let fp = sp
            .zip(height)
            .and_then(|(sp, height)| sp.checked_add(height));
        let mut deduced = *frame;
        deduced.registers.set(FP, fp);
        deduced.is_deduced = true;
        let caller = deduced.step(rule, target.memory)?;
        match self.call_site(target, &caller)? {
            CallSite::NotACall => Err(StackEnd::UnknownRegister),
            _ => Ok(caller),
        }
    }

    fn call_site(&mut self, target: &mut Target, caller: &Cursor) -> Result<CallSite, StackEnd> {
        let Some(place) = target.place(caller) else {
            return Ok(CallSite::NotACall);
        };
        let site = self.sites.get(target.space, place, target.memory)?;
        Ok(match &site.plan {
            // Return addresses that the kernel or a runtime put there.
            Plan::Root | Plan::Planted => CallSite::Indirect,
            Plan::Known(rule) if rule.is_signal => CallSite::Indirect,
            _ => self.sites.call(&site, place, target.memory),
        })
    }

    fn follow_frame_pointer(
        &mut self,
        target: &mut Target,
        frame: &Cursor,
    ) -> Result<Cursor, StackEnd> {
        let caller = Cursor {
            registers: self.frame_pointer.take(&frame.registers, target.memory)?,
            is_return: true,
            sp_is_exact: false,
            is_deduced: frame.is_deduced,
        };
        target.place(&caller).ok_or(StackEnd::BadReturnAddress)?;
        Ok(caller)
    }
}

impl Cursor {
    fn at(registers: Registers) -> Self {
        Self {
            registers,
            is_return: false,
            sp_is_exact: true,
            is_deduced: false,
        }
    }

    /// A runtime finds the caller of its code by the frame pointer.
    fn after_generated(registers: Registers) -> Self {
        Self {
            sp_is_exact: cfg!(target_arch = "x86_64"),
            is_return: true,
            ..Self::at(registers)
        }
    }

    fn instruction(&self) -> u64 {
        self.registers.pc.wrapping_sub(self.is_return.into())
    }

    fn step(&self, rule: &Rule, memory: &mut dyn Memory) -> Result<Self, StackEnd> {
        Ok(Self {
            registers: rule.apply(&self.registers, memory)?,
            is_return: !rule.is_signal,
            sp_is_exact: true,
            is_deduced: self.is_deduced,
        })
    }
}

impl<'a> Target<'a> {
    fn new(space: &'a AddressSpace, memory: &'a mut dyn Memory) -> Self {
        Self {
            space,
            memory,
            unmapped: 0,
        }
    }

    fn place(&mut self, frame: &Cursor) -> Option<Place<'a>> {
        let (pc, is_return) = (frame.registers.pc, frame.is_return);
        let address = pc.checked_sub(is_return.into())?;
        let Some(code) = self.space.find(address) else {
            self.unmapped = address;
            return None;
        };
        Some(Place {
            code,
            pc,
            is_return,
        })
    }
}
