//! What a frame of a profile stands for.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FrameKind {
    User,
    Kernel,
    /// What the thread waits in or for, such as `[blocked: read]` or `[lock NAME held by THREAD]`.
    Wait,
    /// Why a stack has no further callers: it was cut, or could not be unwound.
    End,
    /// Any other remark.
    Marker,
}

impl FrameKind {
    pub fn is_code(self) -> bool {
        matches!(self, Self::User | Self::Kernel)
    }
}
