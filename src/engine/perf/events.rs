//! Opens the events and their rings, and explains a refusal.

use anyhow::{Error, Result, anyhow, ensure};
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};
use perf_event_open_sys::bindings::{self as abi, perf_event_attr};

use crate::arch;
use crate::engine::targets::refusal;
use crate::model::Pid;
use crate::sys::perf::{Event, Ring};
use crate::sys::proc::{self, Task};

/// Tried in turn. Anyone may lock the last on each CPU.
const DEFAULT_BYTES: [usize; 3] = [2 << 20, 1 << 20, 512 << 10];
/// A record can't exceed 64 KB.
const LARGEST_STACK: usize = 60 << 10;
const MOST_KERNEL_FRAMES: u16 = 64;

/// One ring for each CPU, and what is needed to feed a thread's samples into them.
pub struct Rings {
    pub by_cpu: Vec<(u32, Ring)>,
    /// The CPU time between two samples of a thread.
    pub period_ns: u64,
    pub sees_kernel: bool,
    with_children: bool,
}

impl Rings {
    pub fn open(period_ns: u64, pages: Option<usize>, with_children: bool) -> Result<Self> {
        let sees_kernel = Event::open(clock_event(), 0, u32::MAX).is_ok();
        Event::open(idle_event(), 0, u32::MAX).map_err(explain)?;
        let mut by_cpu = Err(anyhow!("no ring size to try"));
        let defaults = DEFAULT_BYTES.map(|bytes| (bytes / procfs::page_size() as usize).max(1));
        for &pages in pages.as_ref().map_or(&defaults[..], std::slice::from_ref) {
            by_cpu = by_cpu.or_else(|_| map_rings(pages));
        }
        Ok(Self {
            by_cpu: by_cpu?,
            // Slightly off, so as not to keep step with periodic work.
            period_ns: period_ns + period_ns * 137 / 10_000,
            sees_kernel,
            with_children,
        })
    }

    /// Samples a thread and those that it starts, now or from its next exec, while the result lives.
    pub fn follow(&self, tid: Pid, from_exec: bool) -> nix::Result<Vec<Event>> {
        let mut event = clock_event();
        event.__bindgen_anon_1.sample_period = self.period_ns;
        event.sample_type = (abi::PERF_SAMPLE_TID
            | abi::PERF_SAMPLE_TIME
            | abi::PERF_SAMPLE_PERIOD
            | abi::PERF_SAMPLE_CALLCHAIN
            | abi::PERF_SAMPLE_REGS_USER
            | abi::PERF_SAMPLE_STACK_USER)
            .into();
        event.sample_regs_user = arch::PERF_REGISTERS;
        event.sample_max_stack = MOST_KERNEL_FRAMES;
        event.set_exclude_kernel((!self.sees_kernel).into());
        event.set_exclude_callchain_kernel((!self.sees_kernel).into());
        event.set_exclude_callchain_user(1);
        event.set_disabled(from_exec.into());
        event.set_enable_on_exec(from_exec.into());
        event.set_inherit(1);
        event.set_sample_id_all(1);
        event.set_task(1);
        event.set_comm(1);
        event.set_comm_exec(1);
        event.set_mmap(1);
        event.set_mmap2(1);
        let events = self.by_cpu.iter().map(|(cpu, ring)| {
            event.sample_stack_user = (ring.size() / 4).min(LARGEST_STACK) as u32;
            event.set_inherit_thread((!self.with_children).into());
            let opened = Event::open(event, tid, *cpu).or_else(|errno| {
                // Before Linux 5.13 children are sampled anyway, and their records ignored.
                event.set_inherit_thread(0);
                Event::open(event, tid, *cpu).map_err(|_| errno)
            })?;
            opened.write_to(ring).map(|()| opened)
        });
        events.collect()
    }

    /// The kernel lets a thread trade its events with a child that has inherited them all, so the
    /// first ones can end with that child, and then take no new period. One that is not inherited
    /// keeps them where they are.
    pub fn keep_with(&self, tid: Pid) -> Option<Event> {
        Event::open(idle_event(), tid, u32::MAX).ok()
    }
}

fn clock_event() -> perf_event_attr {
    let mut event = perf_event_attr {
        type_: abi::PERF_TYPE_SOFTWARE,
        config: abi::PERF_COUNT_SW_CPU_CLOCK.into(),
        clockid: libc::CLOCK_MONOTONIC,
        ..Default::default()
    };
    event.set_use_clockid(1);
    event.set_exclude_hv(1);
    event.set_disabled(1);
    event
}

/// One that takes no samples, and that anyone may open who may use perf at all.
fn idle_event() -> perf_event_attr {
    let mut event = clock_event();
    event.set_exclude_kernel(1);
    event
}

/// The rings belong to idle events on our own thread, so they outlast any target.
fn map_rings(pages: usize) -> Result<Vec<(u32, Ring)>> {
    let cpus = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_CONF);
    let mut rings = Vec::new();
    for cpu in 0..cpus.ok().flatten().unwrap_or(1) as u32 {
        let event = match Event::open(idle_event(), 0, cpu) {
            Err(Errno::ENODEV | Errno::EINVAL) => continue,
            event => event.map_err(explain)?,
        };
        let ring = Ring::map(event, pages).map_err(|error| {
            let limit = getrlimit(Resource::RLIMIT_MEMLOCK).map_or(0, |limit| limit.0 / 1024);
            let allowed = proc::kernel_setting("perf_event_mlock_kb").unwrap_or(0);
            match error.raw_os_error() {
                Some(libc::EPERM) => anyhow!(
                    "rings of {pages} pages exceed the locked-memory limit ({allowed} KB for each \
                    CPU, plus `ulimit -l` of {limit} KB); lower --ring-pages or raise the limit"
                ),
                _ => anyhow!("can't map a ring of {pages} pages: {error}; lower --ring-pages"),
            }
        })?;
        rings.push((cpu, ring));
    }
    ensure!(!rings.is_empty(), explain(Errno::ENODEV));
    Ok(rings)
}

/// Why perf_event is refused altogether.
fn explain(errno: Errno) -> Error {
    let own = Task::leader(std::process::id() as Pid).status().ok();
    let is_filtered = own.and_then(|status| status.number("Seccomp")) == Some(2);
    let cause = match (proc::kernel_setting("perf_event_paranoid"), errno) {
        (None, _) => "this kernel has no support for it".to_owned(),
        (_, Errno::EPERM | Errno::ENOSYS) if is_filtered => {
            "a seccomp filter forbids it".to_owned()
        }
        (Some(level @ 3..), _) => format!("kernel.perf_event_paranoid is {level}, and 2 is needed"),
        _ if is_filtered => "a seccomp filter or a security module forbids it".to_owned(),
        _ => errno.desc().to_lowercase(),
    };
    anyhow!("perf_event is refused: {cause}; use the default engine, --engine ptrace")
}

/// Why it is refused for one thread. It takes the same right as reading its memory.
pub fn explain_for(task: Task, errno: Errno) -> Error {
    match errno {
        Errno::EACCES | Errno::EPERM => refusal::explain(task, errno),
        _ => explain(errno),
    }
}
