//! Reads the files of running targets before the clock starts. A runtime's frames can be read only
//! once its file has been recognised, which takes Node's many ticks.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use super::host::ProcHost;
use super::modules::Modules;
use crate::model::Pid;
use crate::sys::maps;
use crate::sys::proc::Task;

/// No more processes are begun after the first, and a file that hangs is given up on after the second.
const PATIENCE: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(1));

#[derive(Default)]
pub struct Preloaded(pub(super) Modules);

impl Preloaded {
    pub fn of(pids: Vec<Pid>) -> Self {
        let (sender, receiver) = mpsc::channel();
        let load = move || {
            let (mut modules, mut host, start) =
                (Modules::default(), ProcHost::new(), Instant::now());
            for pid in pids
                .into_iter()
                .take_while(|_| start.elapsed() < PATIENCE.0)
            {
                let task = Task::leader(pid);
                for region in maps::executable(task)
                    .iter()
                    .flatten()
                    .filter(|it| it.inode != 0)
                {
                    let id = modules.file(&mut host, task, region);
                    if let Some(image) = modules
                        .get(id)
                        .filter(|it| it.runtime.is_some())
                        .and_then(|it| it.image())
                    {
                        image.load_tables();
                    }
                }
            }
            _ = sender.send(Self(modules));
        };
        // Without it, the recorder reads them as it meets them.
        _ = thread::Builder::new()
            .name("preloader".to_owned())
            .spawn(load);
        receiver.recv_timeout(PATIENCE.1).unwrap_or_default()
    }
}
