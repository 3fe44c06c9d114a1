//! The offsets that differ between versions. They hold for every patch release of each, by the
//! declarations in `vm_core.h` and `internal/class.h`.

use crate::arch::PTHREAD_MUTEX_SIZE as MUTEX;

#[derive(Clone, Copy)]
pub struct Offsets {
    pub minor: u8,
    pub thread_context: u64,
    /// The link by which a thread is queued for the GVL.
    pub thread_queue_node: u64,
    /// In the thread itself in 3.1, and later in its `rb_native_thread`.
    pub pthread: u64,
    /// These two count from a ractor's list of threads.
    pub gvl_holder: u64,
    pub gvl_end: u64,
    pub frame_size: u64,
    /// `insns_info`, in an `rb_iseq_constant_body`.
    pub body_instructions: u64,
}

impl Offsets {
    pub fn of(minor: u8) -> Option<Self> {
        let v3_1 = Self {
            minor,
            thread_context: 40,
            thread_queue_node: 104,
            pthread: 80,
            gvl_holder: 32,
            gvl_end: 176 + MUTEX,
            frame_size: 64,
            body_instructions: 120,
        };
        let v3_2 = Self {
            thread_context: 48,
            thread_queue_node: 56,
            pthread: 8,
            body_instructions: 112,
            ..v3_1
        };
        let v3_3 = Self {
            thread_queue_node: 72,
            pthread: 16,
            gvl_holder: 32 + MUTEX,
            gvl_end: 88 + MUTEX,
            frame_size: 56,
            ..v3_2
        };
        match minor {
            1 => Some(v3_1),
            2 => Some(v3_2),
            3 | 4 => Some(v3_3),
            _ => None,
        }
    }
}
