//! Finds a socket's addresses, and the socket at its other end.

use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;

use procfs::net::TcpState;
use rustc_hash::FxHashMap;

use crate::model::text::printable_bytes;
use crate::model::waits::SocketRole;
use crate::sys::descriptor::Protocol;
use crate::sys::proc::Task;
use crate::sys::sock_diag::{Diag, InetSocket, UnixSocket, canonical};

const MOST_UNIX_ROLES: usize = 1 << 16;
static OWN_NETWORK: LazyLock<u64> = LazyLock::new(|| network_of(Task::own()).unwrap_or(0));

#[derive(Default)]
pub struct Sockets {
    /// By network namespace. `None` where the kernel can't be asked, and `/proc` must do.
    diags: FxHashMap<u64, Option<Diag>>,
    tables: FxHashMap<(u64, Protocol), InetTable>,
    listing: Option<Listing>,
    unix_roles: FxHashMap<u64, SocketRole>,
}

/// What is known of one socket.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Connection {
    /// The server's address.
    pub name: String,
    pub addresses: String,
    pub role: SocketRole,
    /// The inode at the other end, if that is on this machine.
    pub peer: Option<u64>,
    /// The server has yet to accept it, so the peer is its listener.
    pub is_pending: bool,
}

pub enum Lookup {
    Found(Connection),
    /// Ask again once [`Sockets::list_on`] has nothing left to do.
    Later,
    Unknown,
}

#[derive(Default)]
struct InetTable {
    listed_at: u64,
    /// The listing stopped before IPv6, because it had its answer.
    is_partial: bool,
    by_inode: FxHashMap<u64, InetSocket>,
    /// Inodes, by local and remote address.
    by_ends: FxHashMap<(SocketAddr, SocketAddr), u64>,
    /// By port.
    listeners: FxHashMap<u16, Vec<InetSocket>>,
}

/// The kernel finds an inode's addresses only by listing a whole table, which can be long.
struct Listing {
    task: Task,
    wanted: u64,
    key: (u64, Protocol),
    /// The last is being listed.
    families: Vec<i32>,
    is_asked: bool,
    table: InetTable,
}

fn network_of(task: Task) -> Option<u64> {
    Some(std::fs::metadata(task.path("ns/net")).ok()?.ino())
}

impl Sockets {
    pub fn role(&self, inode: u64) -> Option<SocketRole> {
        let inet = |table: &InetTable| Some(table.role(table.by_inode.get(&inode)?));
        (self.tables.values().find_map(inet)).or_else(|| self.unix_roles.get(&inode).copied())
    }

    /// A table that was listed before `asked_at` may lack the answer.
    pub fn look_up(&mut self, task: Task, protocol: Protocol, inode: u64, asked_at: u64) -> Lookup {
        let network = network_of(task).unwrap_or(*OWN_NETWORK);
        let table = self.tables.get(&(network, protocol));
        let known = table.and_then(|table| table.connection(protocol, inode));
        let is_partial = table.is_some_and(|table| table.is_partial);
        let known = known.filter(|known| !is_partial || known.peer.is_some());
        let is_fresh =
            table.is_some_and(|it| it.listed_at >= asked_at) && (!is_partial || known.is_some());
        if is_fresh || known.as_ref().is_some_and(|known| !known.is_pending) {
            return known.map_or(Lookup::Unknown, Lookup::Found);
        }
        if self.listing.is_some() {
            return Lookup::Later;
        }
        let diag = self.diags.entry(network).or_insert_with(|| match network {
            own if own == *OWN_NETWORK => Diag::open().ok(),
            _ => Diag::open_beside(task),
        });
        if protocol == Protocol::Unix {
            let found = (diag.as_mut().and_then(|diag| unix_connection(diag, inode)))
                .or_else(|| unix_in_proc(task, inode));
            if self.unix_roles.len() > MOST_UNIX_ROLES {
                self.unix_roles.clear();
            }
            (self.unix_roles).extend(found.as_ref().map(|it| (inode, it.role)));
            return found.map_or(Lookup::Unknown, Lookup::Found);
        }
        if let Some((diag, table)) = diag.as_mut().zip(self.tables.get_mut(&(network, protocol)))
            && let Some(own) = table.by_inode.get(&inode).filter(|_| known.is_some())
            && let Ok(other) = diag.tcp(own.remote, own.local)
        {
            // All that can change of a pending connection is who has accepted it.
            table.add(other);
            return (table.connection(protocol, inode)).map_or(Lookup::Unknown, Lookup::Found);
        }
        self.listing = Some(Listing {
            task,
            wanted: inode,
            key: (network, protocol),
            families: vec![libc::AF_INET6, libc::AF_INET],
            is_asked: false,
            table: InetTable {
                listed_at: crate::sys::clock::now(),
                ..InetTable::default()
            },
        });
        Lookup::Later
    }

    /// Does a little of the listing that is under way. Returns whether there was one.
    pub fn list_on(&mut self) -> bool {
        let Some(listing) = &mut self.listing else {
            return false;
        };
        listing.go_on(self.diags.get_mut(&listing.key.0).and_then(Option::as_mut));
        if let Some(done) = self.listing.take_if(|it| it.families.is_empty()) {
            self.tables.insert(done.key, done.table);
        }
        true
    }

    /// A socket in a target's namespace would keep that alive.
    pub fn sweep(&mut self) {
        if self.listing.is_none() {
            self.diags.retain(|&network, _| network == *OWN_NETWORK);
            self.tables.retain(|key, _| key.0 == *OWN_NETWORK);
        }
    }
}

impl Listing {
    fn go_on(&mut self, diag: Option<&mut Diag>) {
        let Some(&family) = self.families.last() else {
            return;
        };
        let (protocol, mut found) = (self.key.1, Vec::new());
        let number = match protocol {
            Protocol::Udp => libc::IPPROTO_UDP,
            _ => libc::IPPROTO_TCP,
        };
        let is_complete = diag.and_then(|diag| {
            if !std::mem::replace(&mut self.is_asked, true) {
                diag.list_inet(family, number).ok()?;
            }
            diag.take_inet(&mut found).ok()
        });
        if is_complete.is_none() {
            found = inet_in_proc(self.task, protocol, family).unwrap_or_default();
        }
        found.into_iter().for_each(|it| self.table.add(it));
        if is_complete != Some(false) {
            self.families.pop();
            self.is_asked = false;
            let answer = self.table.connection(protocol, self.wanted);
            if answer.is_some_and(|answer| answer.peer.is_some()) {
                self.table.is_partial = self.families.drain(..).count() > 0;
            }
        }
    }
}

impl InetTable {
    fn add(&mut self, socket: InetSocket) {
        self.by_inode.insert(socket.inode, socket);
        match socket.is_listening {
            true => (self.listeners.entry(socket.local.port()).or_default()).push(socket),
            false => drop((self.by_ends).insert((socket.local, socket.remote), socket.inode)),
        }
    }

    fn listener(&self, address: SocketAddr) -> Option<&InetSocket> {
        let mut on_port = self.listeners.get(&address.port())?.iter();
        on_port.find(|it| it.local == address || it.local.ip().is_unspecified())
    }

    fn role(&self, socket: &InetSocket) -> SocketRole {
        match socket.is_listening || socket.remote.port() == 0 {
            true => SocketRole::Listening,
            false if self.listener(socket.local).is_some() => SocketRole::Accepted,
            false => SocketRole::Client,
        }
    }

    fn connection(&self, protocol: Protocol, inode: u64) -> Option<Connection> {
        let socket = self.by_inode.get(&inode)?;
        let (role, InetSocket { local, remote, .. }) = (self.role(socket), *socket);
        let peer = self.by_ends.get(&(remote, local)).copied();
        let is_pending = peer == Some(0) && role == SocketRole::Client;
        let listener = self.listener(remote).filter(|_| is_pending);
        Some(Connection {
            name: if role == SocketRole::Client {
                remote
            } else {
                local
            }
            .to_string(),
            addresses: match (protocol, role) {
                (Protocol::Udp, SocketRole::Listening) => format!("udp {local}"),
                (Protocol::Udp, _) => format!("udp {local} -> {remote}"),
                (_, SocketRole::Listening) => format!("tcp listening on {local}"),
                _ => format!("tcp {local} -> {remote}"),
            },
            role,
            peer: (peer.filter(|&inode| inode != 0)).or(listener.map(|it| it.inode)),
            is_pending,
        })
    }
}

fn inet_in_proc(task: Task, protocol: Protocol, family: i32) -> Option<Vec<InetSocket>> {
    let process = procfs::process::Process::new(task.pid).ok()?;
    let socket = |inode, local, remote, is_listening| InetSocket {
        inode,
        local: canonical(local),
        remote: canonical(remote),
        is_listening,
    };
    let is_4 = family == libc::AF_INET;
    if protocol == Protocol::Udp {
        let all = if is_4 { process.udp() } else { process.udp6() }.ok()?;
        let sockets = all.into_iter();
        return Some(Vec::from_iter(sockets.map(|it| {
            socket(it.inode, it.local_address, it.remote_address, false)
        })));
    }
    let all = if is_4 { process.tcp() } else { process.tcp6() }.ok()?;
    let open = all.into_iter().filter(|it| it.state != TcpState::TimeWait);
    Some(Vec::from_iter(open.map(|it| {
        let is_listening = it.state == TcpState::Listen;
        socket(it.inode, it.local_address, it.remote_address, is_listening)
    })))
}

fn unix_connection(diag: &mut Diag, inode: u64) -> Option<Connection> {
    let own = diag.unix(inode).ok()?;
    let peer = match own.peer {
        Some(0) => (diag.unix_listeners().ok()?.into_iter()).find(|it| it.pending.contains(&inode)),
        peer => peer.and_then(|peer| diag.unix(peer).ok()),
    };
    Some(describe_unix(&own, peer.as_ref()))
}

/// `/proc` doesn't know peers.
fn unix_in_proc(task: Task, inode: u64) -> Option<Connection> {
    let all = procfs::process::Process::new(task.pid).ok()?.unix().ok()?;
    let path = all.into_iter().find(|it| it.inode == inode)?.path;
    let own = UnixSocket {
        name: path
            .unwrap_or_default()
            .into_os_string()
            .into_encoded_bytes(),
        ..UnixSocket::default()
    };
    Some(describe_unix(&own, None))
}

fn describe_unix(own: &UnixSocket, peer: Option<&UnixSocket>) -> Connection {
    let (role, name) = match (&own.name[..], peer.map_or(&[][..], |it| &it.name)) {
        ([], []) => (SocketRole::None, &[][..]),
        (name, _) if own.is_listening => (SocketRole::Listening, name),
        (name, []) => (SocketRole::Accepted, name),
        (_, name) => (SocketRole::Client, name),
    };
    let name = match name {
        [0, rest @ ..] => format!("@{}", printable_bytes(rest)),
        _ => printable_bytes(name.strip_suffix(&[0]).unwrap_or(name)),
    };
    Connection {
        addresses: format!("unix {name}").trim_end().to_owned(),
        name: if name.is_empty() {
            "pair".to_owned()
        } else {
            name
        },
        role,
        peer: peer.map(|it| it.inode),
        is_pending: peer.is_some_and(|it| it.is_listening),
    }
}
