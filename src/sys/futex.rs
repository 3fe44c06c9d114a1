//! The arguments of `futex`.

use libc::{FUTEX_CLOCK_REALTIME, FUTEX_PRIVATE_FLAG};

#[derive(Clone, Copy)]
pub struct FutexCall {
    /// Its address.
    pub word: u64,
    operation: i32,
    /// The value for which a wait goes to sleep.
    pub expected: u32,
    /// Its address, or 0.
    pub timeout: u64,
}

impl FutexCall {
    pub fn new([word, operation, expected, timeout, ..]: [u64; 6]) -> Self {
        Self {
            word,
            operation: operation as i32,
            expected: expected as u32,
            timeout,
        }
    }

    /// `None` for any other call, or for none.
    pub fn of(call: Option<(i64, [u64; 6])>) -> Option<Self> {
        let (number, arguments) = call?;
        (number == libc::SYS_futex).then(|| Self::new(arguments))
    }

    /// Such as `FUTEX_WAIT`.
    pub fn command(&self) -> i32 {
        self.operation & !(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME)
    }

    pub fn is_private(&self) -> bool {
        self.operation & FUTEX_PRIVATE_FLAG != 0
    }

    pub fn uses_real_time(&self) -> bool {
        self.operation & FUTEX_CLOCK_REALTIME != 0
    }
}
