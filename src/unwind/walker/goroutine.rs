//! Steps from Go's system stack back to a goroutine's.

use super::{Cursor, Target, Walker};
use crate::arch::{FP, SP};
use crate::model::record::StackEnd;
use crate::model::registers::Registers;
use crate::unwind::CallSite;
use crate::unwind::rule::Cfa;
use crate::unwind::site::Plan;

/// Of a Go function that calls onto the system stack.
const LARGEST_SWITCHING_FRAME: u64 = 2048;

impl Walker {
    /// Finds the return address of the Go function at `entry`, which has left the goroutine's stack
    /// without saving a frame pointer. That is a word below its caller's frame pointer which follows
    /// a call of it, in a function whose frame has just that size.
    pub(super) fn return_to_goroutine(
        &mut self,
        target: &mut Target,
        frame: &Cursor,
        entry: u64,
    ) -> Result<Cursor, StackEnd> {
        let fp = frame.registers.get(FP).ok_or(StackEnd::UnknownRegister)?;
        let outer = self.follow_frame_pointer(target, frame)?;
        let called = self.direct_callee(target, &outer)?;
        let mut found = Vec::new();
        for slot in (fp.saturating_sub(LARGEST_SWITCHING_FRAME)..fp).step_by(8) {
            let mut caller = Cursor {
                registers: Registers::at(target.memory.word(slot).unwrap_or(0)),
                sp_is_exact: true,
                ..outer
            };
            caller.registers.set(SP, Some(slot + 8));
            caller.registers.set(FP, Some(fp));
            let Some((place, image)) = target
                .place(&caller)
                .and_then(|it| Some((it, it.code.image.as_ref()?)))
            else {
                continue;
            };
            let site = self.sites.get(target.space, place, target.memory)?;
            let size = Cfa::Register(SP, (fp - slot) as i64 + 8);
            if matches!(&site.plan, Plan::Known(rule) if rule.cfa == size)
                && self.direct_callee(target, &caller)? == Some(entry)
            {
                found.push((
                    caller,
                    image
                        .go_entry(place.linked())
                        .map(|it| it.wrapping_add(place.code.bias)),
                ));
            }
        }
        // An earlier call from the same depth may have left such a word too.
        let is_ambiguous = found.len() > 1;
        found.retain(|it| !is_ambiguous || it.1 == called);
        match found[..] {
            [(caller, _)] => Ok(caller),
            _ => Err(StackEnd::NoUnwindInfo),
        }
    }

    fn direct_callee(
        &mut self,
        target: &mut Target,
        caller: &Cursor,
    ) -> Result<Option<u64>, StackEnd> {
        Ok(match self.call_site(target, caller)? {
            CallSite::Direct(distance) => Some(caller.registers.pc.wrapping_add_signed(distance)),
            _ => None,
        })
    }
}
