//! Gives sockets their addresses.

use procfs::net::TcpState;
use rustc_hash::FxHashMap;

use crate::model::Pid;
use crate::model::text::printable_bytes;
use crate::sys::budget::Budget;
use crate::sys::clock::MILLISECOND;

const MOST_SOCKETS: usize = 1 << 16;

/// By inode. The kernel lists all of a network's sockets at once, and slowly.
pub struct Sockets {
    known: FxHashMap<u64, String>,
    budget: Budget,
}

impl Default for Sockets {
    fn default() -> Self {
        Self {
            known: FxHashMap::default(),
            budget: Budget::new(200, 20 * MILLISECOND),
        }
    }
}

impl Sockets {
    pub fn addresses(&mut self, pid: Pid, inode: u64) -> Option<&str> {
        if !self.known.contains_key(&inode) {
            let listed = self.budget.spend(|| list(pid, inode))?;
            if self.known.len() > MOST_SOCKETS {
                self.known.clear();
            }
            self.known.insert(inode, String::new());
            self.known.extend(listed);
        }
        self.known
            .get(&inode)
            .map(String::as_str)
            .filter(|text| !text.is_empty())
    }
}

/// Reads tables until one holds `wanted`.
fn list(pid: Pid, wanted: u64) -> FxHashMap<u64, String> {
    let mut found = FxHashMap::default();
    let Ok(process) = procfs::process::Process::new(pid) else {
        return found;
    };
    for socket in process.unix().unwrap_or_default() {
        let path = socket
            .path
            .map(|path| printable_bytes(path.as_os_str().as_encoded_bytes()));
        found.insert(
            socket.inode,
            path.map_or("unix".to_owned(), |path| format!("unix {path}")),
        );
    }
    if found.contains_key(&wanted) {
        return found;
    }
    for socket in [process.tcp(), process.tcp6()]
        .into_iter()
        .flatten()
        .flatten()
    {
        let text = match socket.state {
            TcpState::Listen => format!("tcp listening on {}", socket.local_address),
            _ => format!("tcp {} -> {}", socket.local_address, socket.remote_address),
        };
        found.insert(socket.inode, text);
    }
    for socket in [process.udp(), process.udp6()]
        .into_iter()
        .flatten()
        .flatten()
    {
        let text = match socket.remote_address.port() {
            0 => format!("udp {}", socket.local_address),
            _ => format!("udp {} -> {}", socket.local_address, socket.remote_address),
        };
        found.insert(socket.inode, text);
    }
    found
}
