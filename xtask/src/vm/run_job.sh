#!/bin/sh
# Runs /xtask/job in a guest, sends the result to the host, and powers off.
set -e

# Prints the device of the channel to the host that is called $1. The names arrive a moment after the driver.
port() {
    for _ in $(seq 200); do
        if name=$(grep -l -s -x "$1" /sys/class/virtio-ports/*/name); then
            echo "/dev/$(basename "$(dirname "$name")")"
            return
        fi
        sleep 0.1
    done
    echo "no channel to the host: the kernel needs VIRTIO_PCI and VIRTIO_CONSOLE" >&2
    return 1
}
stdout=$(port stdout)
stderr=$(port stderr)
result=$(port result)

status=0
sh /xtask/job </dev/null >"$stdout" 2>"$stderr" || status=$?
echo $status >/xtask/result/status
dmesg | grep -E '\] (Oops|kernel BUG|BUG: (kernel|unable))' >/xtask/result/oops || true
sh /xtask/collect
tar -c -C /xtask/result . >"$result"
poweroff -f
