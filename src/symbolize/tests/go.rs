//! Go's own table, held against what the Go runtime says of itself.

use super::*;
use crate::binary::GoTable;
use crate::testing::for_all_damage;

fn build(environment: &str, flags: &str, link_flags: &str) -> Workshop {
    let build = format!("{environment} go build {flags}");
    Workshop::with(&format!(
        "cp $SRC/inlined.go .
        {build} -ldflags='{link_flags}' -o full inlined.go
        case '{environment}' in *arm64*) aarch64-linux-gnu-strip full -o app;; *) strip full -o app;; esac"
    ))
}

/// The address of the call in `main.outer`, and the frames there.
fn runtime_s_account(workshop: &Workshop) -> (u64, String) {
    let printed = workshop.run("./full");
    let words: Vec<_> = printed.split_whitespace().collect();
    let [offset, inner, inner_line, _, outer, outer_line] = words[..] else {
        panic!("{printed}");
    };
    let address = workshop.address("full", "main.outer") + offset.parse::<u64>().unwrap();
    (
        address,
        format!("{outer}:{outer_line} {inner}:{inner_line}"),
    )
}

fn check_frames(workshop: &Workshop, call: u64) {
    let table = GoTable::load(&workshop.binary("app")).unwrap();
    let start = |name| {
        let script = format!("readelf -Ws full | awk '$8 ~ /^{name}(.abi0)?$/ {{print $2}}'");
        let printed = workshop.run(&script);
        let mut addresses = printed.lines().map(|line| u64::from_str_radix(line, 16));
        // A wrapper may share the name; the assembly comes first.
        addresses.by_ref().map(Result::unwrap).min().unwrap()
    };
    let frame = |name| table.frame(start(name)).unwrap();
    assert_eq!(table.function_name(call), Some("main.outer"));
    assert_eq!(frame("main.outer").sp_delta, 0);
    assert!(table.frame(call).unwrap().sp_delta >= 8);
    assert!(frame("runtime.goexit").is_root && !frame("main.outer").is_root);
    assert!(frame("runtime.mcall").switches_stacks && !frame("main.outer").switches_stacks);
    assert_eq!(table.frame(0), None);
}

#[test]
#[ignore = "needs go and lld"]
fn stripped_programs_have_names_lines_and_inlined_calls() {
    for (flags, link_flags) in [
        ("", ""),
        ("-buildmode=pie", ""),
        ("", "-linkmode=external"),
        ("-buildmode=pie", "-linkmode=external"),
        (
            "-buildmode=pie",
            "-linkmode=external -extldflags=-fuse-ld=lld",
        ),
    ] {
        let workshop = build("CGO_ENABLED=1 CC=cc", flags, link_flags);
        let (call, frames) = runtime_s_account(&workshop);
        let mut case = workshop.case("app", &[call]);
        assert_eq!(case.names(), [frames.as_str()], "{flags} {link_flags}");
        let file = &case.recording.names[&(1, call)].symbols[1].file;
        assert!(file.ends_with("/inlined.go"), "{file}");
        check_frames(&workshop, call);

        let mut bytes = std::fs::read(workshop.path("app")).unwrap();
        bytes[60..64].fill(0);
        let without_sections = Binary::from_bytes(bytes).unwrap();
        assert_eq!(
            Case::new(vec![], without_sections, &[call]).names(),
            [frames]
        );
    }
}

#[test]
#[ignore = "needs go and binutils for arm64"]
fn programs_for_arm64_are_read_too() {
    let workshop = build("GOARCH=arm64", "", "");
    let script = "aarch64-linux-gnu-objdump --disassemble=main.outer full | grep 'bl.*<main.leaf>'";
    let printed = workshop.run(script);
    let call = u64::from_str_radix(printed.split(':').next().unwrap().trim(), 16).unwrap();
    let names = workshop.case("app", &[call + 3]).names();
    assert_eq!(names, ["main.outer:28 main.middle:23"]);
    check_frames(&workshop, call);
}

#[test]
#[ignore = "needs go"]
fn a_damaged_table_costs_only_answers() {
    let workshop = build("", "", "");
    let (call, _) = runtime_s_account(&workshop);
    let sound = std::fs::read(workshop.path("app")).unwrap();
    let table = workshop.binary("app").section_data(".gopclntab").unwrap();
    let start = sound.windows(64).position(|at| at == &table[..64]).unwrap();
    for damaged in [start..start + 72, start..start + table.len()] {
        for_all_damage(&sound[damaged.clone()], |part| {
            let mut bytes = sound.clone();
            bytes[damaged.clone()].fill(0xff);
            bytes[start..][..part.len()].copy_from_slice(part);
            let binary = Binary::from_bytes(bytes).unwrap();
            let table = GoTable::load(&binary);
            for (table, address) in table
                .iter()
                .flat_map(|t| [(t, call), (t, call / 2 + 0x20_0000)])
            {
                assert!(
                    table
                        .frame(address)
                        .is_none_or(|frame| frame.sp_delta < 1 << 31)
                );
                assert!(
                    table
                        .places(&binary, address)
                        .is_none_or(|places| !places.is_empty())
                );
            }
        });
    }
}
