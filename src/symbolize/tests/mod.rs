//! Names addresses of real files, built by real tools.

mod advice;
mod damage;
mod debug_files;
mod go;
mod symbols;

use std::fs::File;
use std::process::Command;
use std::sync::Arc;

use super::*;
use crate::binary::Binary;
use crate::model::record::{Header, Node};

/// The frames at `probe` in `inlined.c`.
const AT_PROBE: &str = "outer:16 middle:12 inner:8";

/// A folder to build in.
pub struct Workshop(tempfile::TempDir);

impl Workshop {
    /// Runs a script in a new folder. `$SRC` is the folder of fixtures.
    pub fn with(script: &str) -> Self {
        let workshop = Self(tempfile::tempdir().unwrap());
        workshop.run(script);
        workshop
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn binary(&self, name: &str) -> Binary {
        Binary::open(File::open(self.path(name)).unwrap()).unwrap()
    }

    fn run(&self, script: &str) -> String {
        let output = Command::new("sh")
            .args(["-ec", script])
            .env(
                "SRC",
                concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/names"),
            )
            .current_dir(&self.0)
            .output()
            .unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{script}: {errors}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// A symbol's address, according to binutils.
    fn address(&self, file: &str, symbol: &str) -> u64 {
        let script = format!("readelf -Ws {file} | awk '$8 == \"{symbol}\" {{print $2; exit}}'");
        u64::from_str_radix(self.run(&script).trim(), 16).expect(symbol)
    }

    /// A recording of these addresses of a file.
    fn case(&self, file: &str, addresses: &[u64]) -> Case {
        let path = self.path(file).into_os_string().into_encoded_bytes();
        Case::new(path, self.binary(file), addresses)
    }

    fn debug_dir(&self, name: &str) -> Options {
        Options {
            debug_dirs: vec![self.path(name)],
            debuginfod: false,
        }
    }
}

/// A recording with one module.
struct Case {
    recording: Recording,
    sources: FxHashMap<u32, Source>,
    warnings: Vec<String>,
}

impl Case {
    fn new(path: Vec<u8>, binary: Binary, addresses: &[u64]) -> Self {
        let module = Module {
            path,
            build_id: binary.build_id.clone(),
            size: binary.size,
            modified_ns: binary.modified_ns,
            ..Module::default()
        };
        let (binary, root) = (Arc::new(binary), None);
        Self::of(module, Source::Elf { binary, root }, addresses)
    }

    fn of(module: Module, source: Source, addresses: &[u64]) -> Self {
        let mut recording = Recording::new(Header::default());
        recording.modules.push(Module { id: 1, ..module });
        let nodes = (1..).zip(addresses).map(|(id, &address)| Node {
            id,
            parent: 0,
            module: 1,
            address,
        });
        recording.nodes.extend(nodes);
        Self {
            recording,
            sources: FxHashMap::from_iter([(1, source)]),
            warnings: Vec::new(),
        }
    }

    /// As `report` has it: with nothing held open.
    fn later(mut self) -> Self {
        self.sources.clear();
        self
    }

    fn names(&mut self) -> Vec<String> {
        self.names_with(Options::default())
    }

    /// For each address, its functions as `name` or `name:line`.
    fn names_with(&mut self, options: Options) -> Vec<String> {
        let mut symbolizer = Symbolizer::new(options);
        self.warnings = symbolizer.name(&mut self.recording, &self.sources, &mut |_| {});
        let show = |symbol: &Symbol| match symbol.line {
            0 => symbol.name.clone(),
            line => format!("{}:{line}", symbol.name),
        };
        let nodes = self.recording.nodes[1..].iter();
        let names = nodes.map(|node| &self.recording.names[&(node.module, node.address)]);
        names
            .map(|name| name.symbols.iter().map(show).collect::<Vec<_>>().join(" "))
            .collect()
    }

    #[track_caller]
    fn assert_warns(&self, words: &str) {
        let is_expected = matches!(&self.warnings[..], [only] if only.contains(words));
        assert!(is_expected, "{:?}", self.warnings);
    }
}

#[test]
fn the_symbolizer_can_move_to_another_thread() {
    let workshop = Workshop::with("cc -O2 $SRC/inlined.c -o app");
    let mut case = workshop.case("app", &[workshop.address("app", "main")]);
    let mut symbolizer = Symbolizer::new(Options::default());
    symbolizer.name(&mut case.recording, &case.sources, &mut |_| {});
    let expected = std::mem::take(&mut case.recording.names);
    // Only what the symbolizer has kept can name it now.
    workshop.run("rm app");
    let again = std::thread::spawn(move || {
        symbolizer.name(&mut case.recording, &FxHashMap::default(), &mut |_| {});
        case.recording.names
    });
    assert_eq!(again.join().unwrap(), expected);
}
