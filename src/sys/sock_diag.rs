//! Asks the kernel about the sockets of a network namespace. See sock_diag(7).

use std::fs::File;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sched::{CloneFlags, setns};
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};

use super::proc::Task;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const HEADER_SIZE: usize = 16;
const TCP_LISTEN: u8 = 10;
/// All but `SYN_RECV`, `TIME_WAIT` and `NEW_SYN_RECV`, which no process has open.
const OPEN_STATES: u32 = !(1 << 3 | 1 << 6 | 1 << 12);

/// One request at a time: its answers must all be taken before the next.
pub struct Diag {
    socket: OwnedFd,
    buffer: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct InetSocket {
    /// 0 for a connection that has yet to be accepted.
    pub inode: u64,
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub is_listening: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct UnixSocket {
    pub inode: u64,
    /// Empty if it has none. An accepted socket has its listener's.
    pub name: Vec<u8>,
    /// 0 for one that has yet to be accepted.
    pub peer: Option<u64>,
    pub is_listening: bool,
    /// Of a listener: the sockets that wait for it to accept them.
    pub pending: Vec<u64>,
}

impl Diag {
    /// For the sampler's own namespace.
    pub fn open() -> nix::Result<Self> {
        let (flags, protocol) = (SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkSockDiag);
        Ok(Self {
            socket: socket::socket(AddressFamily::Netlink, SockType::Raw, flags, protocol)?,
            buffer: vec![0; 32 << 10],
        })
    }

    /// For a target's namespace, which takes root.
    pub fn open_beside(task: Task) -> Option<Self> {
        let namespace = File::open(task.path("ns/net")).ok()?;
        let enter = move || setns(namespace, CloneFlags::CLONE_NEWNET).and_then(|()| Self::open());
        std::thread::Builder::new()
            .spawn(enter)
            .ok()?
            .join()
            .ok()?
            .ok()
    }

    /// Begins a list that [`Self::take_inet`] gives piece by piece.
    pub fn list_inet(&self, family: i32, protocol: i32) -> nix::Result<()> {
        self.send(libc::NLM_F_DUMP, &inet_request(family, protocol))
    }

    /// Unlike a list, this takes no walk over the kernel's whole table.
    pub fn tcp(&mut self, local: SocketAddr, remote: SocketAddr) -> nix::Result<InetSocket> {
        let family = if local.is_ipv4() {
            libc::AF_INET
        } else {
            libc::AF_INET6
        };
        let mut request = inet_request(family, libc::IPPROTO_TCP);
        for (address, port_at, at) in [(local, 8, 12), (remote, 10, 28)] {
            request[port_at..][..2].copy_from_slice(&address.port().to_be_bytes());
            match address.ip() {
                IpAddr::V4(ip) => request[at..][..4].copy_from_slice(&ip.octets()),
                IpAddr::V6(ip) => request[at..][..16].copy_from_slice(&ip.octets()),
            }
        }
        let mut found = None;
        self.send(0, &request)?;
        self.receive(|message| found = parse_inet(message))?;
        // For a connection that is gone, the answer is its listener.
        found.filter(|it| !it.is_listening).ok_or(Errno::ENOENT)
    }

    /// Returns whether the list is complete.
    pub fn take_inet(&mut self, found: &mut Vec<InetSocket>) -> nix::Result<bool> {
        self.receive(|message| found.extend(parse_inet(message)))
    }

    pub fn unix(&mut self, inode: u64) -> nix::Result<UnixSocket> {
        let mut found = None;
        self.send(0, &unix_request(u32::MAX, inode as u32))?;
        self.receive(|message| found = parse_unix(message))?;
        found.ok_or(Errno::ENOENT)
    }

    pub fn unix_listeners(&mut self) -> nix::Result<Vec<UnixSocket>> {
        let mut found = Vec::new();
        self.send(libc::NLM_F_DUMP, &unix_request(1 << TCP_LISTEN, 0))?;
        while !self.receive(|message| found.extend(parse_unix(message)))? {}
        Ok(found)
    }

    fn send(&self, flags: i32, request: &[u8]) -> nix::Result<()> {
        let message = [
            &((HEADER_SIZE + request.len()) as u32).to_ne_bytes()[..],
            &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
            &((libc::NLM_F_REQUEST | flags) as u16).to_ne_bytes(),
            &[0; 8],
            request,
        ];
        socket::send(
            self.socket.as_raw_fd(),
            &message.concat(),
            MsgFlags::empty(),
        )
        .map(drop)
    }

    /// The kernel answers within the call that asks, so there is never a need to wait.
    fn receive(&mut self, mut take: impl FnMut(&[u8])) -> nix::Result<bool> {
        let fd = self.socket.as_raw_fd();
        let length = socket::recv(fd, &mut self.buffer, MsgFlags::MSG_DONTWAIT)?;
        let mut rest = &self.buffer[..length];
        while let Some(size) = number(rest, 0).map(|size| size as usize)
            && let Some(payload) = rest.get(HEADER_SIZE..size)
        {
            let errno = (number(payload, 0).unwrap_or(0) as i32).wrapping_neg();
            match i32::from(u16::from_ne_bytes([rest[4], rest[5]])) {
                libc::NLMSG_DONE if errno == 0 => return Ok(true),
                libc::NLMSG_DONE | libc::NLMSG_ERROR => return Err(Errno::from_raw(errno)),
                _ => take(payload),
            }
            rest = rest.get(size.next_multiple_of(4)..).unwrap_or_default();
        }
        Ok(false)
    }
}

/// An IPv4 client of an IPv6 listener has its address in both forms.
pub fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

fn number(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// A `struct inet_diag_req_v2` with no addresses and no cookie.
fn inet_request(family: i32, protocol: i32) -> [u8; 56] {
    let mut request = [0; 56];
    request[..2].copy_from_slice(&[family as u8, protocol as u8]);
    request[4..8].copy_from_slice(&OPEN_STATES.to_ne_bytes());
    request[48..].fill(u8::MAX);
    request
}

fn unix_request(states: u32, inode: u32) -> Vec<u8> {
    const NAME_PEER_AND_PENDING: u32 = 1 | 4 | 8;
    let no_cookie = u32::MAX;
    let words = [states, inode, NAME_PEER_AND_PENDING, no_cookie, no_cookie];
    let family = [libc::AF_UNIX as u8, 0, 0, 0];
    (family
        .into_iter()
        .chain(words.into_iter().flat_map(u32::to_ne_bytes)))
    .collect()
}

/// A `struct inet_diag_msg`.
fn parse_inet(message: &[u8]) -> Option<InetSocket> {
    let address = |port_at: usize, at: usize| {
        let ip = match i32::from(*message.first()?) {
            libc::AF_INET => IpAddr::from(*message.get(at..)?.first_chunk::<4>()?),
            _ => IpAddr::from(*message.get(at..)?.first_chunk::<16>()?),
        };
        let port = u16::from_be_bytes(*message.get(port_at..)?.first_chunk()?);
        Some(canonical(SocketAddr::new(ip, port)))
    };
    Some(InetSocket {
        inode: number(message, 68)?.into(),
        local: address(4, 8)?,
        remote: address(6, 24)?,
        is_listening: message[1] == TCP_LISTEN,
    })
}

/// A `struct unix_diag_msg` and its attributes.
fn parse_unix(message: &[u8]) -> Option<UnixSocket> {
    let mut socket = UnixSocket {
        inode: number(message, 4)?.into(),
        is_listening: message[2] == TCP_LISTEN,
        ..UnixSocket::default()
    };
    let mut rest = message.get(16..)?;
    while let Some(&[size_low, size_high, kind, _]) = rest.first_chunk()
        && let size = usize::from(u16::from_ne_bytes([size_low, size_high]))
        && let Some(value) = rest.get(4..size)
    {
        let mut inodes = (value.as_chunks().0.iter()).map(|&it| u32::from_ne_bytes(it).into());
        match kind {
            0 => socket.name = value.to_vec(),
            2 => socket.peer = inodes.next(),
            3 => socket.pending = inodes.collect(),
            _ => {}
        }
        rest = rest.get(size.next_multiple_of(4)..).unwrap_or_default();
    }
    Some(socket)
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::os::unix::net::UnixStream;

    use proptest::prelude::*;

    use super::*;
    use crate::testing::for_all;

    fn inode(socket: &impl AsRawFd) -> u64 {
        let descriptor = Task::own().descriptor(socket.as_raw_fd());
        descriptor.identity().unwrap().1.inode
    }

    #[test]
    fn the_kernel_names_both_ends() {
        let mut diag = Diag::open().unwrap();
        let (one, other) = UnixStream::pair().unwrap();
        assert_eq!(diag.unix(inode(&one)).unwrap().peer, Some(inode(&other)));

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let mut found = Vec::new();
        diag.list_inet(libc::AF_INET, libc::IPPROTO_TCP).unwrap();
        while !diag.take_inet(&mut found).unwrap() {}
        let listed = found.iter().find(|it| it.inode == inode(&client)).unwrap();
        assert_eq!(listed.local, client.local_addr().unwrap());
        assert_eq!(listed.remote, listener.local_addr().unwrap());
        let accepted = listener.accept().unwrap().0;
        let other = diag.tcp(listed.remote, listed.local).unwrap();
        assert_eq!(other.inode, inode(&accepted));
    }

    #[test]
    fn no_message_causes_a_panic() {
        for_all(prop::collection::vec(0..24u8, 0..100), |bytes| {
            assert_eq!(parse_inet(&bytes).is_some(), bytes.len() >= 72);
            assert_eq!(parse_unix(&bytes).is_some(), bytes.len() >= 16);
        });
    }
}
