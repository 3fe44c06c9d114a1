//! Bad files cost names, and nothing else.

use super::*;
use crate::testing::for_all_damage;

fn assert_all_printable(names: &[String]) {
    let is_printable = |name: &String| !name.is_empty() && !name.contains(char::is_control);
    assert!(names.iter().all(is_printable), "{names:?}");
}

#[test]
fn damage_to_any_table_leaves_every_address_a_name() {
    let workshop = Workshop::with("cc -O2 -g $SRC/inlined.c -o app");
    let binary = workshop.binary("app");
    let sound = std::fs::read(workshop.path("app")).unwrap();
    let plt = binary.section(".plt").unwrap().address;
    let addresses = [0, plt + 32, workshop.address("app", "probe"), u64::MAX];
    let check = |bytes: Vec<u8>| {
        if let Ok(binary) = Binary::from_bytes(bytes) {
            assert_all_printable(&Case::new(b"app".into(), binary, &addresses).names());
        }
    };
    for_all_damage(&sound, |bytes| check(bytes.to_vec()));
    let sections = [
        ".debug_info",
        ".debug_abbrev",
        ".debug_line",
        ".symtab",
        ".dynamic",
    ];
    for name in sections {
        let section = binary.section_data(name).unwrap();
        let start = sound.windows(section.len()).position(|at| at == section);
        for_all_damage(&section, |damaged| {
            let mut bytes = sound.clone();
            bytes[start.unwrap()..][..damaged.len()].copy_from_slice(damaged);
            if name == ".dynamic" {
                bytes[60..64].fill(0);
            }
            check(bytes);
        });
    }
}

#[test]
fn a_file_that_shrinks_while_it_is_held_loses_its_names() {
    let workshop = Workshop::with("cc -O2 -g $SRC/inlined.c -o app");
    let mut case = workshop.case("app", &[workshop.address("app", "probe")]);
    workshop.run("truncate -s 100 app");
    assert!(case.names()[0].starts_with("app+0x"));
}

#[test]
fn endlessly_nested_dwarf_does_not_overflow_the_stack() {
    let workshop = Workshop::with("cc -no-pie $SRC/nested.s -o app");
    let names = workshop
        .case("app", &[workshop.address("app", "main")])
        .names();
    assert_eq!(names, ["main"]);
}

#[test]
fn a_fifo_in_place_of_a_debug_file_is_not_opened() {
    let workshop = Workshop::with(
        "cc -O2 -g $SRC/inlined.c -o full; objcopy -S --add-gnu-debuglink=full full app",
    );
    let mut case = workshop.case("app", &[workshop.address("full", "probe")]);
    workshop.run("rm full; mkfifo full");
    assert!(case.names()[0].starts_with("app+0x"));
}
