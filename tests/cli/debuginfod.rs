//! `--debuginfod`, against elfutils' own server.

use crate::lab::Lab;

/// The server listens on every interface, so it gets a network of its own.
const SCRIPT: &str = r#"
    ip link set lo up
    debuginfod -F -p 8002 -d :memory: -t0 -g0 served 2>server.log &
    trap "kill $!" EXIT
    export DEBUGINFOD_URLS=http://127.0.0.1:8002 DEBUGINFOD_CACHE_PATH=$PWD/cache NO_PROXY=127.0.0.1
    # It finds the file some time after it starts.
    until DEBUGINFOD_CACHE_PATH=$(mktemp -dp .) debuginfod-find debuginfo ./shares; do sleep 0.1; done
    $SAMPLER run -o unasked.folded -- ./shares 0.5 || exit
    test ! -e cache || exit
    $SAMPLER report unasked.sampler --debuginfod --lines -o fetched.folded || exit
    DEBUGINFOD_URLS=http://127.0.0.1:8003 debuginfod-find debuginfo ./shares
"#;

#[test]
#[ignore = "needs root and debuginfod"]
fn debuginfod_serves_names_only_when_asked_and_into_the_shared_cache() {
    let lab = Lab::new();
    lab.build("stacks/shares", &["-Wl,--build-id"]);
    let split = "mkdir served; objcopy --only-keep-debug shares served/it.debug; strip shares";
    lab.shell(split).ok();
    lab.run(&["unshare", "--net", "sh", "-c", SCRIPT]).ok();
    assert_eq!(lab.stacks("unasked.folded").count(&["main"]), 0);
    assert!(lab.read("fetched.folded").contains(";main (shares.c:"));
}
