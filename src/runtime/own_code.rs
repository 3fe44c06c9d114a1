//! Tells the functions that a program's author would recognise from those of its language's runtime.

use super::{RuntimeWait, runtime_of};
use crate::model::record::{Module, ModuleKind, Node};
use crate::model::recording::Recording;
use crate::model::runtime::Language;

const LIBRARIES: [&str; 6] = [
    "[vdso]",
    "libstdc++",
    "libc++",
    "libgcc_s",
    "libstd-",
    "libgomp",
];
/// Of Rust, C++ and Go, whose standard libraries are compiled into the program.
const NAMESPACES: [&str; 23] = [
    "std::",
    "core::",
    "alloc::",
    "__rust",
    "tokio::",
    "mio::",
    "parking_lot",
    "lock_api::",
    "crossbeam",
    "rayon_core::",
    "futures_",
    "__gnu_cxx::",
    "__gthread",
    "runtime.",
    "runtime/",
    "syscall.",
    "internal/",
    "sync.",
    "os.",
    "net.",
    "time.",
    "bufio.",
    "io.",
];
/// More of Go's, each followed by a dot or a slash.
const GO_PACKAGES: &str = "bytes compress container context crypto database encoding errors fmt hash \
    io log maps math net os path reflect regexp slices sort strconv strings sync testing text unicode";
/// For where the file is unknown, or the C library is linked in.
const C_PREFIXES: [&str; 7] = ["__", "_IO_", "_dl_", "_int_", "pthread_", "libc.so", "[lib"];
const C_FUNCTIONS: &str = "accept accept4 calloc clock_gettime clock_nanosleep clone clone3 close connect \
    epoll_pwait epoll_wait fdatasync fflush fgets flock fprintf fread free fsync fwrite gettimeofday malloc \
    memchr memcmp memcpy memmove memset mmap munmap nanosleep open poll ppoll pread pread64 printf pselect \
    pwrite pwrite64 qsort read readv realloc recv recvfrom recvmsg select sem_wait send sendmsg sendto sleep \
    snprintf start_thread strcmp strlen syscall system usleep wait wait4 waitpid write writev";
const TOP_LEVELS: [&str; 4] = ["<module>", "<main>", "<top (required)>", "{main}"];
/// Functions that every stack of their kind begins with.
const ENTRY_POINTS: [&str; 16] = [
    "_start",
    "__libc_start_",
    "libc_start_main",
    "start_thread",
    "clone",
    "__clone",
    "thread_start",
    "execute_native_thread_routine",
    "std::rt::",
    "std::panic",
    "std::thread::",
    "std::sys::",
    "core::ops::function::",
    "__rust_try",
    "runtime.goexit",
    "runtime.main",
];

/// `module` is `None` if it is unknown, as in folded stacks.
pub fn is_own(function: &str, file: &str, module: Option<&Module>) -> bool {
    if let Some((module, runtime)) = module.and_then(|it| Some((it, runtime_of(it.language())?))) {
        return module.kind() == ModuleKind::Runtime && !(runtime.is_library)(file);
    }
    let is_library = |module: &Module| {
        let name = module.file_name();
        module.is_c_library() || LIBRARIES.iter().any(|start| name.starts_with(start))
    };
    let function = without_type_prefix(function);
    !module.is_some_and(is_library)
        && function != "_start"
        && !NAMESPACES.iter().any(|start| function.starts_with(start))
        && !is_in_go_library(function)
}

fn is_in_go_library(function: &str) -> bool {
    // A file of this name has nameless frames such as `hash.so+0x10`.
    let package = function
        .split_once(['.', '/'])
        .filter(|_| !function.contains("+0x"));
    package.is_some_and(|(package, _)| GO_PACKAGES.split(' ').any(|it| it == package))
}

/// By its name alone.
pub fn is_of_c_library(function: &str) -> bool {
    C_PREFIXES.iter().any(|start| function.starts_with(start))
        || C_FUNCTIONS.split(' ').any(|it| it == function)
}

/// Whether it is where a program or a script begins.
pub fn is_top_level(function: &str) -> bool {
    let name = function.split(" (").next().unwrap_or_default();
    name.rsplit([':', '.']).next() == Some("main")
        || TOP_LEVELS.iter().any(|it| function.starts_with(it))
}

/// A Rust method such as `<&dyn core::Fn as ...>::call` belongs to the crate of its type.
fn without_type_prefix(function: &str) -> &str {
    let function = function.trim_start_matches(['<', '&']);
    (function.trim_start_matches("mut ")).trim_start_matches("dyn ")
}

/// For a function that only calls others.
pub fn is_entry_point(function: &str, module: Option<&Module>) -> bool {
    let function = without_type_prefix(function);
    let is_nameless_start = module.is_some_and(|it| it.is_c_library() && function.contains("+0x"));
    let is_listed = |start: &&str| match function.strip_prefix(start) {
        Some(rest) if start.ends_with([':', '_']) || start.contains("start_main") => {
            !rest.contains("sleep")
        }
        rest => matches!(rest, Some("" | "3" | "2" | ".abi0")),
    };
    is_nameless_start
        || ENTRY_POINTS.iter().any(is_listed)
        || function.contains("FnOnce") && !is_own(function, "", module)
}

/// The function that a stack is best known by. That is the innermost of the program's own, in its
/// runtime's frames if it has any. Of a machine function, it is what is inlined into it only if the
/// function itself is `main` or a closure.
pub fn own_function(recording: &Recording, innermost: u32) -> Option<String> {
    let own_in = |node: &Node| {
        let (module, symbols) = (recording.module(node), recording.symbols(node));
        let own = symbols
            .iter()
            .filter(|it| is_own(&it.name, &it.file, Some(module)));
        let mut own = own.map(|symbol| &symbol.name);
        let is_vague =
            |name: &&String| name.rsplit([':', '.']).next() == Some("main") || name.ends_with('}');
        let first = own
            .clone()
            .next()
            .filter(|_| module.kind() != ModuleKind::Kernel)?;
        Some(own.find(|name| !is_vague(name)).unwrap_or(first).clone())
    };
    let name_of = |node: &Node| Some(recording.symbols(node).first()?.name.clone());
    let all = || recording.frames(innermost);
    let in_runtime = || runtime_frames(recording, innermost);
    // A script's top level says less than the library's function that it calls.
    let callees = std::iter::once(None).chain(in_runtime().map(Some));
    let own_or_called = |(node, callee): (&Node, Option<&Node>)| {
        let own = own_in(node)?;
        let called = callee.filter(|_| TOP_LEVELS.iter().any(|it| own.starts_with(it)));
        called.and_then(name_of).or(Some(own))
    };
    (in_runtime().zip(callees).find_map(own_or_called))
        .or_else(|| name_of(in_runtime().next()?))
        .or_else(|| all().find_map(own_in))
        .or_else(|| name_of(all().next()?))
}

/// What the innermost of a runtime's frames says of a blocked thread's wait.
pub fn runtime_wait(recording: &Recording, innermost: u32) -> Option<RuntimeWait> {
    let node = runtime_frames(recording, innermost).next()?;
    let runtime = runtime_of(recording.module(node).language())?;
    (runtime.wait_in)(&recording.symbols(node).last()?.name)
}

/// Innermost first, without stubs.
fn runtime_frames(recording: &Recording, innermost: u32) -> impl Iterator<Item = &Node> {
    recording.frames(innermost).filter(|node| {
        recording.module(node).kind() == ModuleKind::Runtime
            && recording.name(node).is_some_and(|it| !it.is_stub)
    })
}

/// If a stack has JavaScript frames: the innermost function of the program's own, and the one that it calls.
pub fn synchronous_call(recording: &Recording, innermost: u32) -> Option<(&str, Option<&str>)> {
    let frames = runtime_frames(recording, innermost)
        .filter(|it| recording.module(it).language() == Language::JavaScript);
    let frames = Vec::from_iter(
        frames.filter_map(|it| Some((recording.name(it)?.symbols.first()?, recording.module(it)))),
    );
    let own = frames
        .iter()
        .position(|(it, module)| is_own(&it.name, &it.file, Some(module)));
    let own = own.unwrap_or(0);
    Some((
        &frames.get(own)?.0.name,
        own.checked_sub(1).map(|it| &*frames[it].0.name),
    ))
}
