# In the guest, under systemd: follows the production guide with the .deb in $DIST, and stops the
# agent in the middle of runs. $REGISTRY is the storage of a registry with a Python image.
set -eu
cd /tmp
until_it_works() {
    for _ in $(seq 300); do
        "$@" >/dev/null 2>&1 && return
        sleep 1
    done
    "$@"
}
trap '[ $? = 0 ] || journalctl --no-pager -n 80 -u "levada-*"' EXIT

# An address that is not loopback's, so that the daemons use TLS, as they do between machines.
ip address add 192.0.2.1/32 dev lo
ip route add default dev lo src 192.0.2.1
echo "{version: 0.1, http: {addr: '127.0.0.1:5001'}, storage: {filesystem: {rootdirectory: '$REGISTRY'}}}" >registry.yml
docker-registry serve registry.yml >/dev/null 2>&1 &

dpkg --install "$DIST"/*.deb
systemctl enable --now levada-controller
levada login https://192.0.2.1:7401 </var/lib/levada-controller/admin-token
echo "join = \"$(levada token create --role join)\"" >>/etc/levada/agent.toml
echo LEVADA_IMAGE=127.0.0.1:5001/python:test >/etc/levada/agent.env
systemctl enable --now levada-agent
is_ready() { levada runs --url https://192.0.2.1:7400 && levada nodes | grep -w up; }
until_it_works is_ready
levada doctor

mkdir slow
echo "{name: slow, functions: {f: {handler: main.f, max_instances: 2}},
  steps: [{call: f, with: {n: '\${ input }'}}]}" >slow/levada.yaml
printf 'import time\ndef f(n):\n    time.sleep(2)\n    return n * n\n' >slow/main.py
levada deploy slow
[ "$(levada invoke slow --input 3)" = 9 ]
ctr --namespace levada tasks ls | grep RUNNING

for stop in 'restart' 'kill --signal=KILL'; do
    for n in $(seq 8); do echo "$n $(levada invoke slow --input "$n" --detach)"; done >started
    levada runs --status running | grep -q slow
    systemctl $stop levada-agent
    while read -r n run; do
        has_result() { levada show "$run" --json | grep -E "\"output\": ?$((n * n))\b"; }
        until_it_works has_result
    done <started
    echo "after systemctl $stop, all 8 runs have their results"
done

tar -C /var/lib/levada-controller -czf backup.tar.gz controller.json secrets-key.json ca.pem packs
systemctl stop levada-controller
rm -r /var/lib/levada-controller /var/lib/private/levada-controller
mkdir -m 700 /var/lib/levada-controller
tar -C /var/lib/levada-controller -xf backup.tar.gz
systemctl start levada-controller
until_it_works levada deploy slow
[ "$(levada invoke slow --input 4)" = 16 ]
echo 'the controller is back from its backup'

dpkg --remove levada
[ -z "$(ctr --namespace levada containers ls --quiet)" ]
