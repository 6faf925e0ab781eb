#!/bin/busybox sh
# shellcheck shell=dash
# A guest's first process: sets the machine up, and has /xtask/run_job do the rest.
# If it fails, the kernel panics, QEMU ends, and the host shows the console.
set -e
export PATH=/bin:/usr/bin HOME=/root RUST_BACKTRACE=0

# Nothing can pivot_root away from the initramfs itself, so everything runs on a mount of its own.
if [ ! -d /xtask/result ]; then
    /bin/busybox --install -s /bin
    mkdir -p /xtask/result /mnt /proc /sys /dev /tmp /run /root /etc /usr/bin
    mount -o bind / /mnt
    cd /mnt
    mount -o move . /
    exec chroot . /init
fi

chmod 755 /
chmod 1777 /tmp
[ -e /usr/bin/env ] || ln -s /bin/busybox /usr/bin/env
printf 'root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n' >/etc/passwd
printf 'root:x:0:\nnogroup:x:65534:\n' >/etc/group
echo '127.0.0.1 localhost' >/etc/hosts
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
sh -e /xtask/drivers

if [ -b /dev/vda ]; then
    mount -t ext4 /dev/vda /mnt
    cp -a /xtask /suites /mnt
    cat >/mnt/etc/systemd/system/job.service <<END
[Unit]
DefaultDependencies=no
Requires=multi-user.target
After=multi-user.target
FailureAction=poweroff-immediate
[Service]
Environment=HOME=/root
ExecStart=/bin/sh /xtask/run_job
END
    cd /mnt
    mount -o move . /
    exec chroot . /sbin/init --unit=job.service
fi

mkdir /dev/pts /dev/shm
mount -t devpts devpts /dev/pts
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
ip link set lo up

unified=/sys/fs/cgroup
if grep -q profiler.cgroup=v1 /proc/cmdline; then
    unified=/sys/fs/cgroup/unified
    mount -t tmpfs tmpfs /sys/fs/cgroup
    mkdir $unified
    # runc does not start without the second.
    for controller in perf_event devices; do
        mkdir /sys/fs/cgroup/$controller
        mount -t cgroup -o $controller cgroup /sys/fs/cgroup/$controller
    done
fi
mount -t cgroup2 cgroup2 $unified
# As an init system would. Until some controller is enabled, new cgroups get no perf_event state.
for controller in cpu io memory pids; do
    echo +$controller >$unified/cgroup.subtree_control || true
done

if [ -f /xtask/test_pmu.ko ]; then
    grep -m 2 -E ' perf_(event_overflow|callchain)$' /proc/kallsyms >/xtask/symbols
    address() { echo "0x$(grep "$1" /xtask/symbols | cut -d ' ' -f 1)"; }
    insmod /xtask/test_pmu.ko overflow="$(address overflow)" callchain="$(address callchain)"
fi

exec sh /xtask/run_job
