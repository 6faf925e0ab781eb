#!/bin/sh
# A rustc wrapper for the eBPF build. Cargo derives each crate's symbol hashes from, among other things, the absolute
# path of its source. Names in BTF carry those hashes, so this derives them from the crate's name and version alone.
for argument; do
    shift
    case $argument in
    metadata=*) argument="metadata=${CARGO_PKG_NAME:-}-${CARGO_PKG_VERSION:-}" ;;
    esac
    set -- "$@" "$argument"
done
exec "$@"
