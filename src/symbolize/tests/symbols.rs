//! Symbol tables and stubs.

use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt};

use super::*;
use crate::model::record::{Activity, Lock};

const LIBRARY: &str = "cc -O1 -fno-toplevel-reorder -shared -fPIC $SRC/library.c -o full.so
    strip full.so -o lib.so";

#[test]
fn the_known_alias_wins_and_nameless_functions_get_a_box_each() {
    let workshop = Workshop::with(LIBRARY);
    let [fetch, sizeless, first, second] = ["fetch", "sizeless", "first_private", "second_private"]
        .map(|symbol| workshop.address("full.so", symbol));
    let addresses = [fetch + 4, sizeless + 1, first, first + 8, second + 4];
    let [first, second] = [first, second].map(|start| format!("lib.so+{start:#x}"));
    let names = workshop.case("lib.so", &addresses).names();
    assert_eq!(names, ["fetch", "sizeless", &first, &first, &second]);
}

#[test]
#[ignore = "needs xz"]
fn mini_debug_info_adds_to_the_dynamic_symbols() {
    let workshop = Workshop::with(LIBRARY);
    workshop.run(
        "objcopy --only-keep-debug full.so mini; objcopy -S -K first_private mini; xz mini
        objcopy --add-section .gnu_debugdata=mini.xz lib.so",
    );
    let addresses = ["fetch", "first_private"].map(|symbol| workshop.address("full.so", symbol));
    let names = workshop.case("lib.so", &addresses).names();
    assert_eq!(names, ["fetch", "first_private"]);
}

#[test]
fn cpp_names_are_demangled() {
    let workshop = Workshop::with("cc -Douter=_ZN2ns5outerEi -O2 -g $SRC/inlined.c -o app");
    let names = workshop
        .case("app", &[workshop.address("app", "probe")])
        .names();
    assert_eq!(names, [format!("ns::{AT_PROBE}")]);
}

/// Each `name@plt` that binutils sees, at its first and its fifth byte.
fn stubs(workshop: &Workshop, objdump: &str) -> (Vec<u64>, Vec<String>) {
    let labels = workshop.run(&format!(
        "{objdump} -d app | grep '^[0-9a-f]* <[a-z_]*@plt>'"
    ));
    let stubs = labels.lines().flat_map(|line| {
        let (address, name) = line.split_once(' ').unwrap();
        let address = u64::from_str_radix(address, 16).unwrap();
        [0, 4].map(|offset| {
            (
                address + offset,
                name.trim_matches(['<', '>', ':']).to_owned(),
            )
        })
    });
    stubs.unzip()
}

fn check_stubs(compiler: &str, objdump: &str) {
    let workshop = Workshop::with(&format!("{compiler} -O2 -s $SRC/inlined.c -o app"));
    let (addresses, expected) = stubs(&workshop, objdump);
    assert!(expected.contains(&"clock@plt".into()), "{compiler}");
    let names = workshop.case("app", &addresses).names();
    assert_eq!(names, expected, "{compiler}");
}

#[test]
fn stubs_are_named_as_objdump_names_them() {
    check_stubs("cc", "objdump");
    check_stubs("cc -no-pie -Wl,-z,now", "objdump");
    #[cfg(target_arch = "x86_64")]
    check_stubs("cc -fcf-protection -Wl,-z,ibtplt", "objdump");
}

#[test]
#[ignore = "needs lld, mold, gold and a compiler for arm64"]
fn stubs_of_every_linker_and_of_arm64_are_named() {
    check_stubs("cc -fuse-ld=lld", "objdump");
    check_stubs("cc -fuse-ld=gold", "objdump");
    for flags in ["", "-no-pie -Wl,-z,force-bti,-z,pac-plt"] {
        let compiler = format!("aarch64-linux-gnu-gcc {flags}");
        check_stubs(&compiler, "aarch64-linux-gnu-objdump");
    }
    // objdump can't read mold's stubs, but mold labels them.
    let workshop = Workshop::with("cc -fuse-ld=mold $SRC/inlined.c -o full; strip full -o app");
    let stub = workshop.address("full", "clock$plt");
    let names = workshop.case("app", &[stub, stub + 10]).names();
    assert_eq!(names, ["clock@plt", "clock@plt"]);
}

#[test]
fn an_image_from_memory_is_named_through_its_dynamic_section() {
    for (hash_style, bias) in [("gnu", 0), ("sysv", 0), ("gnu", 0x7f12_3456_7000_u64)] {
        let flags = format!("-shared -fPIC -Wl,--hash-style={hash_style}");
        let workshop = Workshop::with(&format!("cc -O1 {flags} $SRC/library.c -o app"));
        let (mut addresses, mut expected) = stubs(&workshop, "objdump");
        for symbol in ["fetch", "sizeless"] {
            addresses.push(workshop.address("app", symbol));
            expected.push(symbol.into());
        }
        let image = as_in_memory(&workshop, bias);
        assert!(image.sections.is_empty());
        assert_eq!(
            Case::new(b"app".into(), image, &addresses).names(),
            expected
        );
    }
}

/// `app` with no section headers, and with the pointers in its dynamic section relocated.
fn as_in_memory(workshop: &Workshop, bias: u64) -> Binary {
    const POINTER_TAGS: [u64; 6] = [4, 5, 6, 7, 23, 0x6fff_fef5];
    let mut bytes = std::fs::read(workshop.path("app")).unwrap();
    bytes[60..64].fill(0);
    let dynamic = workshop.binary("app").section_data(".dynamic").unwrap();
    let start = bytes.windows(dynamic.len()).position(|at| at == dynamic);
    let words = bytes[start.unwrap()..][..dynamic.len()].as_chunks_mut().0;
    for [tag, value] in words.as_chunks_mut().0 {
        if POINTER_TAGS.contains(&u64::from_le_bytes(*tag)) {
            *value = (u64::from_le_bytes(*value) + bias).to_le_bytes();
        }
    }
    Binary::from_bytes(bytes).unwrap()
}

#[test]
fn the_vdso_names_its_clock() {
    let maps = procfs::process::Process::myself().unwrap().maps().unwrap();
    let is_vdso = |map: &_| matches!(map, &procfs::process::MMapPath::Vdso);
    let (start, end) = maps.iter().find(|m| is_vdso(&m.pathname)).unwrap().address;
    let mut bytes = vec![0; (end - start) as usize];
    let memory = File::open("/proc/self/mem").unwrap();
    memory.read_exact_at(&mut bytes, start).unwrap();
    let addresses: Vec<_> = (0..end - start).collect();
    let vdso = Binary::from_bytes(bytes).unwrap();
    let names = Case::new(b"[vdso]".into(), vdso, &addresses).names();
    let in_clock = names.iter().filter(|name| name.ends_with("clock_gettime"));
    assert!(in_clock.count() >= 5);
}

#[test]
fn locks_are_named_as_variables_and_code_in_no_module_is_unknown() {
    let workshop = Workshop::with("cc -O2 -g $SRC/inlined.c -o app");
    let counters = workshop.address("app", "counters");
    let mut case = workshop.case("app", &[0x1234]);
    case.recording.nodes[1].module = 0;
    let waits = [counters, counters + 8].map(|module_address| Activity {
        lock: Some(Lock {
            module: 1,
            module_address,
            ..Lock::default()
        }),
        ..Activity::default()
    });
    case.recording.activities.extend(waits);
    assert_eq!(case.names(), ["[unknown]"]);
    let name = |address| &case.recording.names[&(1, address)].symbols[0].name;
    assert_eq!(name(counters), "counters");
    assert_eq!(name(counters + 8), "counters+0x8");
}

#[test]
fn jit_code_is_named_once_its_own_map_lists_it() {
    let mut map = tempfile::tempfile().unwrap();
    let is_root = nix::unistd::geteuid().is_root();
    if is_root {
        std::os::unix::fs::fchown(&map, Some(1234), None).unwrap();
    }
    let (owner, held) = (map.metadata().unwrap().uid(), map.try_clone().unwrap());
    let held = Some(Arc::new(held));
    let case = |uid| {
        let module = Module {
            kind: ModuleKind::Jit.into(),
            ..Module::default()
        };
        let (map, root) = (held.clone(), None);
        Case::of(
            module,
            Source::Jit {
                inherited: Vec::new(),
                map,
                root,
                uid,
            },
            &[0x1008],
        )
    };
    let (mut own, mut foreign) = (case(owner), case(owner + 1));
    assert_eq!(own.names(), ["[jit]"]);
    map.write_all(b"1000 10 compiled\n").unwrap();
    assert_eq!(own.names(), ["compiled"]);
    assert_eq!(foreign.names(), ["[jit]"]);
    foreign.assert_warns("another user");
}
