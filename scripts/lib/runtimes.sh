# shellcheck shell=bash

# Where the tests find each version of an interpreter, as NAME/bin/PROGRAM.
export RUNTIMES=${RUNTIMES:-$PWD/target/runtimes}

# Installs from conda-forge those that are missing. A name is a package and a version, such as python3.12.
need_runtimes() {
    local name package
    for name in "$@"; do
        case $name in
        python*t) package=python-freethreading=${name//[a-z]/} ;;
        *) package=${name%%[0-9]*}=${name//[a-z]/} ;;
        esac
        [[ -e $RUNTIMES/$name/.complete ]] && continue
        rm -rf "${RUNTIMES:?}/$name"
        micromamba create -qy -p "$RUNTIMES/$name" -c conda-forge "$package" >/dev/null
        touch "$RUNTIMES/$name/.complete"
    done
}
