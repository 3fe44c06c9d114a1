//! DWARF, wherever it is kept.

use super::*;
use crate::binary::Root;
use crate::model::text::hex;

const SEPARATE: &str = "cc -O2 -g $FLAGS $SRC/inlined.c -o full
    objcopy --only-keep-debug --compress-debug-sections full kept
    strip full -o app";

/// A workshop with `app`, and the address of its probe according to `full`.
fn build(flags: &str, script: &str) -> (Workshop, [u64; 1]) {
    let workshop = Workshop::with(&format!("FLAGS='{flags}'\n{script}"));
    let probe = workshop.address("full", "probe");
    (workshop, [probe])
}

fn check_flags(compiler: &str, flags: &str) {
    let script = format!(
        "{compiler} -O2 -g $FLAGS -c $SRC/inlined.c
        {compiler} -O2 -g $FLAGS inlined.o -o full"
    );
    let (workshop, probe) = build(flags, &script);
    let mut case = workshop.case("full", &probe);
    assert_eq!(case.names(), [AT_PROBE], "{compiler} {flags}");
    let file = &case.recording.names[&(1, probe[0])].symbols[2].file;
    assert!(file.ends_with("/fixtures/names/inlined.c"), "{file}");
    assert_eq!(case.warnings, [""; 0]);
}

#[test]
fn lines_and_inlined_frames_come_from_every_form_of_dwarf() {
    for flags in [
        "-gdwarf-4",
        "-gdwarf-5 -gz=zlib",
        "-gz=zlib-gnu",
        "-flto",
        "-gdwarf-4 -gsplit-dwarf",
        "-gdwarf-5 -gsplit-dwarf",
    ] {
        check_flags("cc", flags);
    }
}

#[test]
#[ignore = "needs clang, lld, mold, binutils 2.40 and a compiler for arm64"]
fn other_toolchains_give_the_same_frames() {
    check_flags("clang", "-fuse-ld=lld -gsplit-dwarf");
    check_flags("clang", "-fuse-ld=mold -gline-tables-only");
    check_flags("cc", "-Wl,--compress-debug-sections=zstd");
    check_flags("aarch64-linux-gnu-gcc", "");
}

#[test]
fn a_debug_link_is_followed_and_checked() {
    for flags in ["-Wl,--build-id", "-Wl,--build-id=none"] {
        let (workshop, probe) = build(flags, SEPARATE);
        workshop.run("objcopy --add-gnu-debuglink=kept app");
        assert_eq!(workshop.case("app", &probe).names(), [AT_PROBE]);
        workshop.run("mkdir .debug; mv kept .debug");
        assert_eq!(workshop.case("app", &probe).names(), [AT_PROBE]);
        workshop.run("mv .debug elsewhere");
        let names = workshop
            .case("app", &probe)
            .names_with(workshop.debug_dir("elsewhere"));
        assert_eq!(names, [AT_PROBE]);

        workshop.run(&format!("cc -O1 -g {flags} $SRC/inlined.c -o kept"));
        let mut case = workshop.case("app", &probe);
        assert!(case.names()[0].starts_with("app+0x"));
        case.assert_warns("kept is not from the same build as app");
    }
}

fn file_by_build_id(workshop: &Workshop, folder: &str) {
    let id = hex(&workshop.binary("app").build_id);
    let (first, rest) = id.split_at(2);
    let folder = format!("{folder}/.build-id/{first}");
    workshop.run(&format!("mkdir -p {folder}; mv kept {folder}/{rest}.debug"));
}

#[test]
fn a_debug_file_is_found_inside_the_targets_root() {
    let (workshop, probe) = build("-Wl,--build-id", SEPARATE);
    file_by_build_id(&workshop, "usr/lib/debug");
    let mut case = Case::new(b"/app".into(), workshop.binary("app"), &probe);
    let binary = Arc::new(workshop.binary("app"));
    let root = Some(Arc::new(Root::new(&workshop.path("")).unwrap()));
    case.sources.insert(1, Source::Elf { binary, root });
    assert_eq!(case.names(), [AT_PROBE]);
}

#[test]
fn names_outlast_the_binary_and_a_debug_dir_improves_them() {
    let (workshop, probe) = build("-Wl,--build-id", SEPARATE);
    file_by_build_id(&workshop, "debug");
    workshop.run("objcopy --strip-debug full plain");
    let mut cases = ["app", "plain"].map(|file| workshop.case(file, &probe));
    let recorded = cases.each_mut().map(Case::names);
    assert_eq!(recorded[1], ["outer"]);
    workshop.run("rm app plain full");
    for (case, recorded) in cases.into_iter().zip(recorded) {
        let mut case = case.later();
        assert_eq!(case.names(), recorded);
        assert_eq!(case.names_with(workshop.debug_dir("empty")), recorded);
        assert_eq!(case.warnings, [""; 0]);
        assert_eq!(case.names_with(workshop.debug_dir("debug")), [AT_PROBE]);
    }
}

#[test]
fn an_unnamed_capture_uses_the_recorded_path_only_while_the_file_is_the_same() {
    for flags in ["-Wl,--build-id", "-Wl,--build-id=none"] {
        let (workshop, probe) = build(flags, SEPARATE);
        let [mut before, mut after] = [(); 2].map(|_| workshop.case("full", &probe).later());
        assert_eq!(before.names(), [AT_PROBE]);
        workshop.run(&format!("cc -O0 -g {flags} $SRC/inlined.c -o full"));
        assert_eq!(after.names(), [format!("full+{:#x}", probe[0])]);
        after.assert_warns("has changed since the recording");
    }
}

#[test]
#[ignore = "needs llvm-dwp"]
fn split_units_are_found_in_a_package() {
    for flags in ["-gdwarf-4", "-gdwarf-5"] {
        let script = "clang -O2 -g -gsplit-dwarf $FLAGS -c $SRC/inlined.c; cc inlined.o -o full
            mkdir aside; llvm-dwp-19 inlined.dwo -o aside/full.dwp; rm inlined.dwo";
        let (workshop, probe) = build(flags, script);
        let mut case = workshop.case("full", &probe);
        assert!(case.names()[0].starts_with("outer"));
        case.assert_warns(".dwo or .dwp");
        let names = workshop
            .case("full", &probe)
            .names_with(workshop.debug_dir("aside"));
        assert_eq!(names, [AT_PROBE]);
        workshop.run("mv aside/full.dwp .");
        assert_eq!(workshop.case("full", &probe).names(), [AT_PROBE]);
    }
}

#[test]
#[ignore = "needs dwz"]
fn dwz_s_shared_file_is_followed() {
    for flags in ["", "--dwarf-5"] {
        let script =
            "cc -O2 -g $SRC/inlined.c -o full; cp full twin; dwz $FLAGS -m shared full twin";
        let (workshop, probe) = build(flags, script);
        assert_eq!(workshop.case("full", &probe).names(), [AT_PROBE]);
        workshop.run("mkdir aside; mv shared aside; cp twin shared");
        let mut case = workshop.case("full", &probe);
        assert!(case.names()[0].starts_with("outer"));
        case.assert_warns("need shared");
        let names = workshop
            .case("full", &probe)
            .names_with(workshop.debug_dir("aside"));
        assert_eq!(names, [AT_PROBE]);
    }
}
