# Runs containerd in a new mount namespace, with its files in $1, until stdin closes. Each line
# there is START, or a signal for containerd.
dir=$1
[ /proc/$$/ns/mnt -ef /proc/$PPID/ns/mnt ] && exit 1

# Shims and runc keep their state in /run whatever the configuration says. On some hosts
# /etc/resolv.conf leads there too.
resolver=$(readlink -f /etc/resolv.conf)
cp /etc/resolv.conf "$dir/resolv.conf"
mount -t tmpfs -o mode=755 tmpfs /run || exit 1
case $resolver in /run/*) install -D -m 644 "$dir/resolv.conf" "$resolver" ;; esac

# So that one `umount` takes every container's root with it.
mkdir "$dir/state" && mount -t tmpfs tmpfs "$dir/state" || exit 1

containerd=
obey() {
    case $1 in
    START)
        setpriv --pdeathsig KILL containerd --config "$dir/config.toml" &
        containerd=$!
        ;;
    KILL | TERM)
        [ "$containerd" ] && kill "-$1" "$containerd" && wait
        containerd=
        ;;
    *) kill "-$1" "$containerd" ;;
    esac
}
while read -r order; do
    obey "$order"
    echo "rig: obeyed $order"
done
obey KILL

# Shims are daemons, and so not our children; the mount namespace tells ours from others. Again
# until none is left, since a shim may just have started runc.
for _ in $(seq 100); do
    found=
    for process in /proc/[0-9]*; do
        pid=${process#/proc/}
        [ "$pid" != $$ ] && [ "$process/ns/mnt" -ef /proc/$$/ns/mnt ] && kill -KILL "$pid" && found=1
    done
    [ "$found" ] || break
    sleep 0.05
done

# This kills each container and removes its cgroups.
for container in /run/containerd/runc/*/*; do
    id=${container##*/}
    case $id in levada-*) echo "/$id\$" ;; esac
    [ -d "$container" ] && runc --root "${container%/*}" delete --force "$id" >&2
done >"$dir/containers"

# runc knows nothing of the cgroups of a container that it had only half made.
find /sys/fs/cgroup -type d | grep -f "$dir/containers" | while read -r cgroup; do
    for _ in $(seq 100); do
        [ -d "$cgroup" ] && ! rmdir "$cgroup" || break
        kill -KILL $(cat "$cgroup/cgroup.procs")
        sleep 0.05
    done
done

umount --lazy "$dir/state"
rm -rf --one-file-system "$dir"
