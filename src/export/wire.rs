//! Writes a large protocol buffer one field at a time, so that it is never whole in memory.

use std::io::{self, Write};

use prost::Message;
use prost::encoding::message;

pub fn write_field(out: &mut dyn Write, tag: u32, value: &impl Message) -> io::Result<()> {
    let mut bytes = Vec::new();
    message::encode(tag, value, &mut bytes);
    out.write_all(&bytes)
}
