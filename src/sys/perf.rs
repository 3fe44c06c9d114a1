//! `perf_event_open` and its ring buffer.

use std::ffi::c_void;
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use perf_event_open_sys::bindings::{PERF_FLAG_FD_CLOEXEC, PERIOD, perf_event_attr};
use perf_event_open_sys::{ioctls, perf_event_open};

use super::files::Allowance;
use crate::model::Pid;

/// Where `perf_event_mmap_page` keeps the two ends of the ring.
const HEAD_OFFSET: usize = 1024;
const TAIL_OFFSET: usize = 1032;

/// One event, for one thread on one CPU.
pub struct Event {
    descriptor: OwnedFd,
    _allowance: Allowance,
}

impl Event {
    pub fn open(mut attributes: perf_event_attr, tid: Pid, cpu: u32) -> nix::Result<Self> {
        attributes.size = size_of::<perf_event_attr>() as u32;
        let allowance = Allowance::take_needed().ok_or(Errno::EMFILE)?;
        let flags = PERF_FLAG_FD_CLOEXEC.into();
        // SAFETY: `attributes` is valid for the size that it states.
        let fd = unsafe { perf_event_open(&raw mut attributes, tid, cpu as i32, -1, flags) };
        // SAFETY: the descriptor is new, so nothing else owns it.
        let descriptor = Errno::result(fd).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })?;
        Ok(Self {
            descriptor,
            _allowance: allowance,
        })
    }

    /// Changes the period of this event, and of those that inherit it from now on.
    pub fn set_period(&self, period_ns: u64) {
        // SAFETY: the kernel reads one word from `period_ns`.
        unsafe {
            libc::ioctl(
                self.descriptor.as_raw_fd(),
                PERIOD as _,
                &raw const period_ns,
            )
        };
    }

    /// Whether its thread and all that inherited it have ended.
    pub fn is_finished(&self) -> bool {
        let mut polled = [PollFd::new(self.descriptor.as_fd(), PollFlags::empty())];
        poll(&mut polled, 0u8) == Ok(1)
    }

    /// Sends this event's records to a ring on the same CPU.
    pub fn write_to(&self, ring: &Ring) -> nix::Result<()> {
        // SAFETY: the request takes a descriptor, not a pointer.
        let result = unsafe {
            ioctls::SET_OUTPUT(
                self.descriptor.as_raw_fd(),
                ring.event.descriptor.as_raw_fd(),
            )
        };
        Errno::result(result).map(drop)
    }
}

/// The memory in which the kernel leaves records.
pub struct Ring {
    event: Event,
    base: NonNull<c_void>,
    page_size: usize,
    size: usize,
}

impl Ring {
    /// `pages` is a power of two.
    pub fn map(event: Event, pages: usize) -> io::Result<Self> {
        let page_size = procfs::page_size() as usize;
        let size = pages.saturating_mul(page_size);
        let length = NonZeroUsize::new(size.saturating_add(page_size)).ok_or(Errno::EINVAL)?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice aliases nothing.
        let base = unsafe {
            mmap(
                None,
                length,
                access,
                MapFlags::MAP_SHARED,
                &event.descriptor,
                0,
            )
        }?;
        Ok(Self {
            event,
            base,
            page_size,
            size,
        })
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.event.descriptor.as_fd()
    }

    /// Lends the unread bytes, in two parts where they wrap, then gives their room back.
    pub fn drain(&mut self, read: impl FnOnce(&[u8], &[u8])) {
        let head = self.position(HEAD_OFFSET).load(Ordering::Acquire);
        let tail = self.position(TAIL_OFFSET).load(Ordering::Relaxed);
        let length = (head.wrapping_sub(tail) as usize).min(self.size);
        let start = tail as usize % self.size;
        let first = length.min(self.size - start);
        // SAFETY: both parts lie in the data pages, between tail and head, where the kernel does
        // not write until the tail moves on.
        let (first, second) = unsafe {
            let data = self.base.as_ptr().cast::<u8>().add(self.page_size);
            (
                std::slice::from_raw_parts(data.add(start), first),
                std::slice::from_raw_parts(data, length - first),
            )
        };
        read(first, second);
        self.position(TAIL_OFFSET).store(head, Ordering::Release);
    }

    fn position(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: an aligned word of the first page, which stays mapped for as long as `self`.
        unsafe { AtomicU64::from_ptr(self.base.as_ptr().byte_add(offset).cast()) }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: this is the whole of our mapping, and nothing borrows from it any more.
        let _ = unsafe { munmap(self.base, self.page_size + self.size) };
    }
}
