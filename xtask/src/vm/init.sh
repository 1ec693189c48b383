#!/bin/sh
# The guest's first process. Runs the second disk's `tests.sh`, whose output goes to the second
# serial port and whose status to the third. A failure before that panics the kernel.
set -eu
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/root LANG=C.UTF-8 CI=true

run_tests() {
    exec 3>/dev/ttyS1 4>/dev/ttyS2
    stty -F /dev/ttyS1 -opost
    echo "Linux $(uname -r), up after $(cut -d ' ' -f 1 /proc/uptime) s" >&3
    status=0
    sh /disk/tests.sh </dev/null >&3 2>&3 3>&- 4>&- || status=$?
    echo $status >&4

    # stty waits until a port has sent all that it holds.
    stty -F /dev/ttyS1 -opost
    stty -F /dev/ttyS2 -opost
    echo b >/proc/sysrq-trigger
}
[ $$ = 1 ] || { run_tests; exit; }

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mountpoint -q /dev || mount -t devtmpfs devtmpfs /dev
mkdir -p /dev/pts /dev/shm /disk
mount -t devpts devpts /dev/pts
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tracefs tracefs /sys/kernel/tracing
mount -t bpf bpf /sys/fs/bpf
mount -t cgroup2 cgroup2 /sys/fs/cgroup
echo '+cpu +cpuset +io +memory +pids' >/sys/fs/cgroup/cgroup.subtree_control
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr

modprobe --all virtio_pci virtio_blk overlay
mount -o noinit_itable /dev/vda /disk
mkdir -m 1777 /disk/tmp
mount --bind /disk/tmp /tmp
hostname guest
ip link set lo up

[ -e /disk/wants-systemd ] || { run_tests; exit; }
printf '[Unit]\nWants=basic.target\nAfter=basic.target\n[Service]\nExecStart=/init\n' \
    >/etc/systemd/system/tests.service
exec /lib/systemd/systemd --unit=tests.service
