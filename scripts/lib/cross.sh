# shellcheck shell=bash

# Installs what `cargo --target TRIPLE` needs, and sets this shell up for it.
use_target() {
    local triple=$1 compiler
    case $triple in
    "$(uname -m)"-*-musl)
        need_packages musl-tools
        compiler=musl-gcc
        ;;
    aarch64-*)
        # Rust brings its own musl, and the little C among the dependencies suits either libc.
        need_packages gcc-aarch64-linux-gnu libc6-dev-arm64-cross
        compiler=aarch64-linux-gnu-gcc
        export "CARGO_TARGET_$(tr a-z- A-Z_ <<<"$triple")_LINKER=$compiler"
        ;;
    *)
        echo "can't build for $triple on $(uname -m)" >&2
        return 1
        ;;
    esac
    export "CC_${triple//-/_}=$compiler"
    [[ -d $(rustc --print target-libdir --target "$triple") ]] || rustup --quiet target add "$triple"
}
