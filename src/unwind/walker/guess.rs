//! Steps out of code that no table covers.

use super::{Cursor, Target, Walker};
use crate::arch::{FP, SP, code_address};
use crate::model::record::StackEnd;
use crate::model::registers::Registers;
use crate::unwind::CallSite;
use crate::unwind::rule::Rule;
use crate::unwind::site::{Place, Plan};

/// Of the function that a root calls.
const LARGEST_FIRST_FRAME: u64 = 128;
/// No function without a table is believed to have a larger frame.
const LARGEST_GUESSED_FRAME: u64 = 1 << 20;
/// Of generated code that only pushes registers.
const LARGEST_BARE_FRAME: u64 = 160;

impl Walker {
    /// A guess counts only if it finds a real return address.
    pub(super) fn guess(
        &mut self,
        target: &mut Target,
        frame: &Cursor,
        from_code: Option<&Rule>,
    ) -> Result<Cursor, StackEnd> {
        let mut attempts = [from_code.map(Some), Some(None)];
        if !frame.sp_is_exact {
            attempts.reverse();
        }
        let mut end = StackEnd::NoUnwindInfo;
        for attempt in attempts.into_iter().flatten() {
            let caller = match attempt {
                Some(rule) => frame.step(rule, target.memory),
                None => self.follow_nearby_frame_pointer(target, frame),
            };
            match caller.and_then(|caller| self.verify(target, caller, attempt.is_none())) {
                Ok(caller) => return Ok(caller),
                Err(
                    cause @ (StackEnd::UnknownRegister
                    | StackEnd::StackNotCopied
                    | StackEnd::NotSampled),
                ) => return Err(cause),
                Err(StackEnd::BadReturnAddress) => end = StackEnd::BadReturnAddress,
                Err(_) => {}
            }
        }
        Err(end)
    }

    /// Every word of such a frame has been written by it, so the first that follows an indirect call in
    /// the runtime's file is its return address.
    pub(super) fn leave_bare_frame(
        &mut self,
        target: &mut Target,
        frame: &Cursor,
    ) -> Result<Option<Cursor>, StackEnd> {
        let sp = frame.registers.get(SP).ok_or(StackEnd::UnknownRegister)?;
        for slot in (sp..sp.saturating_add(LARGEST_BARE_FRAME)).step_by(8) {
            let mut registers = Registers::at(target.memory.word(slot)?);
            registers.set(SP, Some(slot.wrapping_add(8)));
            // An option makes it keep a frame pointer after all.
            registers.set(
                FP,
                match frame.registers.get(FP) {
                    Some(fp) if fp.wrapping_add(8) == slot => Some(target.memory.word(fp)?),
                    unchanged => unchanged,
                },
            );
            let caller = Cursor {
                registers,
                is_return: true,
                ..*frame
            };
            if target
                .space
                .find(registers.pc)
                .is_some_and(|it| it.is_runtime)
                && self.call_site(target, &caller)? == CallSite::Indirect
            {
                return Ok(Some(caller));
            }
        }
        Ok(None)
    }

    /// The code that starts a thread never returns, so nothing ahead shows its frame. If the first
    /// return address above it is a root's, no frame can lie between.
    pub(super) fn find_root_above(
        &mut self,
        target: &mut Target,
        frame: &Cursor,
    ) -> Result<Option<Cursor>, StackEnd> {
        let Some(sp) = frame.registers.get(SP).filter(|_| frame.is_return) else {
            return Ok(None);
        };
        for slot in (sp..sp.saturating_add(LARGEST_FIRST_FRAME)).step_by(8) {
            let Ok(word) = target.memory.word(slot) else {
                break;
            };
            let mut caller = Cursor {
                registers: Registers::at(code_address(word)),
                ..*frame
            };
            caller.registers.set(SP, Some(slot.wrapping_add(8)));
            let Some(place) = target.place(&caller) else {
                continue;
            };
            let site = self.sites.get(target.space, place, target.memory)?;
            let is_call = !matches!(
                self.sites.call(&site, place, target.memory),
                CallSite::NotACall
            );
            if is_call || place.code.image.is_none() {
                return Ok((site.plan == Plan::Root).then_some(caller));
            }
        }
        Ok(None)
    }

    fn verify(
        &mut self,
        target: &mut Target,
        caller: Cursor,
        blind: bool,
    ) -> Result<Cursor, StackEnd> {
        let place = target.place(&caller).ok_or(StackEnd::BadReturnAddress)?;
        // Interpreters push return addresses of their own making, and move sp as they please.
        let is_generated = place.code.image.is_none();
        if blind && is_generated {
            return Ok(caller);
        }
        match self.call_site(target, &caller)? {
            CallSite::NotACall if is_generated => Ok(Cursor {
                sp_is_exact: false,
                ..caller
            }),
            CallSite::NotACall => Err(StackEnd::NoUnwindInfo),
            // If the function that was called has a table, it isn't the one being left: the
            // frame pointer was its own, and the step would skip it.
            CallSite::Direct(distance) if blind => {
                let callee = Place {
                    pc: place.pc.wrapping_add_signed(distance),
                    is_return: false,
                    ..place
                };
                let site = self.sites.get(target.space, callee, target.memory)?;
                match &site.function {
                    Some(function) if function.start == callee.linked() => {
                        Err(StackEnd::NoUnwindInfo)
                    }
                    _ => Ok(caller),
                }
            }
            _ => Ok(caller),
        }
    }

    fn follow_nearby_frame_pointer(
        &mut self,
        target: &mut Target,
        frame: &Cursor,
    ) -> Result<Cursor, StackEnd> {
        let fp = frame.registers.get(FP).ok_or(StackEnd::UnknownRegister)?;
        match fp.checked_sub(frame.registers.get(SP).unwrap_or(0)) {
            Some(..LARGEST_GUESSED_FRAME) => self.follow_frame_pointer(target, frame),
            _ => Err(StackEnd::NoUnwindInfo),
        }
    }
}
