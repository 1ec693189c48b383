# Installs what is in /dist on a system that has never seen Levada, and uses it.
set -eux
cd /tmp
counts_words() {
    example=$1/share/levada/examples/wordcount
    mkdir -p texts
    printf 'to be or not to be' >texts/hamlet.txt
    said=$("$1/bin/levada" run "$example" --nodes 3 --file books=texts --input '{"top": 2}')
    [ "$said" = '{"words":6,"distinct":4,"top":{"to":2,"be":2}}' ]
}
(cd /dist && sha256sum --check SHA256SUMS)

apt-get install --quiet --yes --no-install-recommends /dist/*.deb >/dev/null
counts_words /usr
apt-get install --quiet --yes --no-install-recommends systemd man-db python3-venv >/dev/null
complaints=$(systemd-analyze verify levada-controller.service levada-agent.service 2>&1)
[ -z "$complaints" ]
man levada-agent | grep -q data-dir
bash -ec '. /usr/share/bash-completion/completions/levada; complete -p levada'
apt-get purge --quiet --yes levada >/dev/null
[ ! -e /etc/levada ]

tar -xf /dist/*.tar.gz -C /usr/local --strip-components=1
counts_words /usr/local
complaints=$(systemd-analyze verify levada-controller.service levada-agent.service 2>&1)
[ -z "$complaints" ]

python3 -m venv env
env/bin/pip install --quiet --no-index /dist/*.whl
env/bin/python -c 'import levada; assert len(levada.buffer(5)) == 5'
ls env/lib/*/site-packages/levada/py.typed
