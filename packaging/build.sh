#!/usr/bin/env bash
# build.sh BINARY PYTHON OUT, from the repository's root: writes the .deb, the tarball and the wheel.
set -euo pipefail
umask 022
binary=$1 python=$2 out=$3
version=$("$binary" --version | cut -d ' ' -f 2)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# What goes under /usr, or from the tarball under /usr/local.
name=levada-$version-$(uname -m)-linux
tree=$work/$name
share=$tree/share
install -D --strip "$binary" "$tree/bin/levada"
install -D -m 644 -t "$tree/lib/systemd/system" packaging/systemd/*
install -D -m 644 -t "$tree/lib/sysctl.d" packaging/30-levada.conf
install -D -m 644 -t "$share/levada/config" packaging/config/*
# It will hold a join token.
chmod 600 "$share/levada/config/agent.toml"
install -D -m 644 LICENSE "$share/doc/levada/copyright"
install -m 644 agent/page/vendor/*.LICENSE README.md LICENSE "$share/doc/levada"
cp -r --no-preserve=mode docs "$share/doc/levada"
tar -c --exclude=__pycache__ --exclude='.*' --mode=go-w,a+rX deploy examples/wordcount |
    tar -x --no-same-owner -C "$share/levada"

mkdir -p "$share"/{man/man1,bash-completion/completions,zsh/site-functions,fish/vendor_completions.d}
"$binary" schema >"$share/levada/levada.schema.json"
"$binary" completions bash >"$share/bash-completion/completions/levada"
"$binary" completions zsh >"$share/zsh/site-functions/_levada"
"$binary" completions fish >"$share/fish/vendor_completions.d/levada.fish"
"$binary" man-pages "$share/man/man1"
gzip -9n "$share"/man/man1/*

mkdir -p "$out"
rm -f "$out"/levada[-_]*
tar -C "$work" --owner=0 --group=0 --sort=name -czf "$out/$name.tar.gz" "$name"

"$python" -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir "$out" sdk/python
[ -e "$out/levada-$version-py3-none-any.whl" ] ||
    { echo "sdk/python/pyproject.toml must have the version $version" >&2; exit 1; }

root=$work/root
mkdir -p "$root/etc" "$root/DEBIAN" "$work/debian"
mv "$tree" "$root/usr"
mv "$root/usr/share/levada/config" "$root/etc/levada"
mv "$root"/usr/share/zsh/{site-functions,vendor-completions}
install -m 755 packaging/debian/{postinst,prerm,postrm} "$root/DEBIAN"
install -m 644 packaging/debian/conffiles "$root/DEBIAN"
# dpkg-shlibdeps wants this file, and reads nothing of it that matters here.
touch "$work/debian/control"
libraries=$(cd "$work" && dpkg-shlibdeps -O root/usr/bin/levada | sed 's/^shlibs:Depends=//')
sed -e "s/@VERSION@/$version/; s/@ARCHITECTURE@/$(dpkg --print-architecture)/" \
    -e "s/@KIB@/$(du -sk "$root" | cut -f 1)/; s/@LIBRARIES@/$libraries/" \
    packaging/debian/control >"$root/DEBIAN/control"
dpkg-deb --root-owner-group -Zgzip --build "$root" "$out"

cd "$out"
sha256sum levada[-_]* >SHA256SUMS
