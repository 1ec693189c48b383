# Writes the layers of a Python image, 0.tar and 1.tar with their .gz, from the host's own release.
set -eu
. /etc/os-release
mirror=$(apt-get indextargets --format '$(REPO_URI)' \
    "Origin: ${NAME%% *}" "Release: $VERSION_CODENAME" 'Component: main' | head -n 1)
[ -n "$mirror" ] || { echo "apt knows no source for $VERSION_CODENAME; run apt-get update" >&2; exit 1; }

# It mounts things, which should not outlive it.
unshare --mount mmdebstrap --variant=extract \
    --include=python3-minimal,libpython3-stdlib,base-files,dash,coreutils,libgcc-s1,libstdc++6 \
    "$VERSION_CODENAME" root "deb $mirror $VERSION_CODENAME main"

# Every test of containers unpacks this, and none needs these, which are a third of it.
(cd root && rm -rf usr/share usr/lib/*/gconv usr/lib/*/libdb-* usr/lib/python3.*/pydoc_data usr/lib/python3.*/test)

# The root will be read-only, so Python would compile its library again at each start.
library=$(cd root && echo usr/lib/python3.*)
chroot root /usr/bin/python3 -m compileall -q "/$library"

tar -C root -cf 0.tar --numeric-owner --exclude="./$library" --exclude='./dev/*' .
tar -C root -cf 1.tar --numeric-owner "./$library"
gzip -1 --keep 0.tar 1.tar
