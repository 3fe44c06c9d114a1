//! Tells a format by its first bytes, and says how to convert one that isn't read.

use anyhow::{Result, bail};
use memchr::memmem;

use super::decode::BYTE_ORDER_MARK;
use super::{perf_script, pprof};

pub enum Format {
    Folded,
    Pprof,
    PerfScript,
}

/// A format's name, and what to do with such a file.
type Refusal = (&'static str, &'static str);

const PERF_DATA: Refusal = (
    "a perf.data file",
    "convert it with: perf script -i FILE > perf.txt",
);
const OUR_EXPORT: &str = "if sampler wrote it, give the .sampler file that was kept beside it";
const DRAWING: Refusal = ("a drawing or a page (SVG or HTML)", OUR_EXPORT);
const SYSPROF: Refusal = ("a Sysprof capture", OUR_EXPORT);

const BY_MAGIC: [(&[u8], Refusal); 13] = [
    (b"PERFILE2", PERF_DATA),
    (b"2ELIFREP", PERF_DATA),
    (
        b"FLR\0",
        (
            "a Java Flight Recorder (JFR) file",
            "convert it with async-profiler's: jfrconv -o collapsed FILE out.folded",
        ),
    ),
    (b"<?xml", DRAWING),
    (b"<svg ", DRAWING),
    (b"<!DOCTYPE ", DRAWING),
    (b"<!doctype ", DRAWING),
    (b"\x5e\x97\xca\xfd", SYSPROF),
    (
        b"\x28\xb5\x2f\xfd",
        ("compressed with zstd", "unpack it with: zstd -d FILE"),
    ),
    (
        b"\xfd7zXZ\0",
        ("compressed with xz", "unpack it with: xz -d FILE"),
    ),
    (
        b"PK\x03\x04",
        ("a zip archive", "unpack it with: unzip FILE"),
    ),
    (
        b"\0\0\0\0\0\0\0\0\x03\0\0\0",
        (
            "a gperftools profile",
            "convert it with: pprof -proto -output=out.pb.gz PROGRAM FILE",
        ),
    ),
    (
        b"\x7fELF",
        (
            "a program, not a profile",
            "profile it with: sampler run -- FILE",
        ),
    ),
];

const SPEEDSCOPE: Refusal = (
    "a speedscope profile",
    r#"convert a sampled one with: jq -r '.shared.frames as $f | .profiles[] | [.samples, .weights] | transpose[] | select(.[0] != []) | "\(.[0] | map($f[.].name) | join(";")) \(.[1])"' FILE > out.folded"#,
);

/// By a word near the start of a JSON document.
const BY_KEY: [(&str, Refusal); 7] = [
    ("speedscope", SPEEDSCOPE),
    (
        r#""callFrame""#,
        (
            "a V8 .cpuprofile",
            r#"convert it with: jq -r 'INDEX(.nodes[]; .id) as $n | def stacks(p): (p + .callFrame.functionName) as $s | "\($s) \(.hitCount // 0)", ($n["\(.children[]?)"] | stacks($s + ";")); .nodes[0] | stacks("")' FILE > out.folded"#,
        ),
    ),
    (r#""traceEvents""#, ("a Chrome trace", OUR_EXPORT)),
    (r#""meta""#, ("a Firefox Profiler profile", OUR_EXPORT)),
    (r#""profiles""#, SPEEDSCOPE),
    (r#""shared""#, SPEEDSCOPE),
    (
        "",
        (
            "JSON",
            "give a capture, pprof, perf script text or folded stacks",
        ),
    ),
];

pub fn format(start: &[u8]) -> Result<Format> {
    let text = start.strip_prefix(BYTE_ORDER_MARK).unwrap_or(start);
    if let Some((what, remedy)) = refusal(text) {
        bail!("it is {what}; {remedy}");
    }
    Ok(match () {
        () if pprof::is_start(start) => Format::Pprof,
        () if perf_script::is_start(text) => Format::PerfScript,
        () => Format::Folded,
    })
}

fn refusal(start: &[u8]) -> Option<Refusal> {
    if crate::capture::has_magic(start) {
        return Some(("a compressed capture", "unpack it with gunzip"));
    }
    // A folded stack may begin with `{main}` or `[unknown]`.
    let mut marks = start.iter().filter(|it| !it.is_ascii_whitespace());
    if let (Some(b'{'), Some(b'"')) | (Some(b'['), Some(b'{')) = (marks.next(), marks.next()) {
        let has = |key: &str| memmem::find(start, key.as_bytes()).is_some();
        return BY_KEY.iter().find(|it| has(it.0)).map(|it| it.1);
    }
    let first_line = start.split(|&byte| byte == b'\n').next()?.trim_ascii();
    // A hostile name may begin as markup does.
    let is_stack = start.starts_with(b"<") && super::folded::split_count(first_line).is_some();
    let known = BY_MAGIC.iter().find(|it| start.starts_with(it.0));
    known.filter(|_| !is_stack).map(|it| it.1)
}
