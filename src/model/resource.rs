//! What a blocked thread waits on.

use super::Pid;
use super::record::LockKind;

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Resource {
    #[default]
    Unknown,
    /// Any of these.
    Files(Vec<OpenFile>),
    /// So many descriptors that they are only counted.
    ManyFiles(usize),
    /// `None` for any child.
    Child(Option<Pid>),
    Futex {
        address: u64,
        kind: LockKind,
        /// What a runtime calls it, or empty.
        name: String,
        /// The thread that holds the word, if that is a runtime's or looks like a pthread mutex.
        owner: Option<Pid>,
        /// The thread whose end is waited for.
        joined: Option<Pid>,
    },
}

/// What a descriptor or a path refers to. Pipes and sockets go by their inodes.
#[derive(Clone, Debug, PartialEq)]
pub enum OpenFile {
    Pipe(u64),
    Socket(u64),
    /// Such as `eventpoll`, with its descriptor.
    Anonymous(String, i32),
    Path(String),
    Unknown(i32),
}

impl Resource {
    /// In words, without a futex's address.
    pub fn describe(&self) -> String {
        let describe = |file: &OpenFile| match file {
            OpenFile::Pipe(inode) => format!("pipe:[{inode}]"),
            OpenFile::Socket(inode) => format!("socket:[{inode}]"),
            OpenFile::Anonymous(kind, fd) => format!("{kind} (fd {fd})"),
            OpenFile::Path(path) => path.clone(),
            OpenFile::Unknown(fd) => format!("fd {fd}"),
        };
        match self {
            Self::Unknown => String::new(),
            Self::Futex { name, .. } => name.clone(),
            Self::Files(files) => Vec::from_iter(files.iter().map(describe)).join(", "),
            Self::ManyFiles(count) => format!("{count} descriptors"),
            Self::Child(Some(pid)) => format!("child {pid}"),
            Self::Child(None) => "any child".to_owned(),
        }
    }
}
