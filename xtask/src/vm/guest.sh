# Writes qemu/, vmlinuz-SERIES for each of the arguments, and root.img, in the current folder.
# The file `init` there becomes the guest's first process.
set -eu
. /etc/os-release
here=$PWD

known() { apt-get indextargets --format '$(REPO_URI)' "$@" 'Component: main' | head -n 1; }
fail() { echo "$*" >&2; exit 1; }

own=$(known "Origin: ${NAME%% *}" "Release: ${VERSION_CODENAME:-}")
[ -n "$own" ] || fail "apt knows no source for $PRETTY_NAME; run apt-get update"
debian=${LEVADA_DEBIAN_MIRROR:-$(known 'Label: Debian')}
[ -n "$debian" ] || fail "the kernels are Debian's, and apt knows no Debian archive:" \
    "set LEVADA_DEBIAN_MIRROR to the URL of one"
security=$(known 'Label: Debian-Security')

# Bookworm alone has both kernels. This apt keeps the host's proxies, and none of its state.
mkdir -p apt/lists/partial apt/archives/partial apt/none
: >apt/status
entry() { echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $1 $2 main"; }
{
    entry "$debian" bookworm
    entry "$debian" bookworm-backports
    [ -z "$security" ] || entry "$security" bookworm-security
} >apt/sources.list
# Backports' QEMU emulates faster. Should that suite be gone, bookworm's own will do.
printf 'Package: *\nPin: release n=bookworm-backports\nPin-Priority: 500\n' >apt/preferences
private() {
    program=$1
    shift
    "$program" -q -o Dir::State::Lists="$here/apt/lists" -o Dir::State::Status="$here/apt/status" \
        -o Dir::State::extended_states="$here/apt/states" -o Dir::Cache="$here/apt" \
        -o Dir::Etc::SourceList="$here/apt/sources.list" -o Dir::Etc::SourceParts="$here/apt/none" \
        -o Dir::Etc::Preferences="$here/apt/preferences" \
        -o Dir::Etc::PreferencesParts="$here/apt/none" -o APT::Sandbox::User=root "$@"
}
# The host's hooks would tidy or refresh the host's own caches.
printf '#clear APT::Update;\n' >apt/config
private apt-get -c apt/config update || echo "warning: going on with the sources that answered" >&2

# Unpacked, not installed: it may conflict with the host's other QEMU packages.
private apt-get install --yes --download-only --no-install-recommends qemu-system-x86
for package in apt/archives/*.deb; do dpkg-deb --extract "$package" qemu; done

# The host's own release, since the tests are linked against its C library.
components=main
[ "$ID" != ubuntu ] || components='main universe'
unshare --mount mmdebstrap --variant=essential --aptopt='APT::Sandbox::User "root"' \
    --include=python3,ca-certificates,containerd,runc,docker-registry,mmdebstrap \
    --include=iproute2,kmod,mount,nftables,procps,systemd \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    "$VERSION_CODENAME" root "deb $own $VERSION_CODENAME $components"

for series; do
    package=$(private apt-cache pkgnames "linux-image-$series." |
        grep -e '-cloud-amd64$' | sort --version-sort | tail -n 1)
    [ -n "$package" ] || fail "$debian has no cloud kernel $series for bookworm"
    private apt-get download "$package"
    dpkg-deb --extract "$package"_*.deb kernel
    release=${package#linux-image-}
    mv "kernel/boot/vmlinuz-$release" "vmlinuz-$series"
    mkdir -p root/lib/modules
    mv "$(find kernel -type d -path "*/lib/modules/$release")" root/lib/modules/
    chroot root /sbin/depmod "$release"
    rm -r kernel "$package"_*.deb
done

install -m 755 init root/init
echo '127.0.0.1 localhost guest' >root/etc/hosts
: >root/etc/resolv.conf
mke2fs -q -t ext4 -O ^has_journal -d root root.img 2G
rm -rf --one-file-system root apt
