#!/bin/sh
# Installs the unit, its user and its settings. Run it as root, once the package is in /opt/clique.
# With a directory as its argument, it installs into that image and starts nothing.
set -eu
root=${1:-}
here=$(dirname "$0")

if [ ! -x "$root/opt/clique/bin/cliqued" ]; then
    echo "install.sh: $root/opt/clique/bin/cliqued is missing: install the package first" >&2
    exit 1
fi
install -D -m 644 "$here/cliqued.service" "$root/etc/systemd/system/cliqued.service"
install -D -m 644 "$here/clique.sysusers" "$root/etc/sysusers.d/clique.conf"
if [ ! -e "$root/etc/clique/cliqued.env" ]; then
    install -D -m 644 "$here/cliqued.env" "$root/etc/clique/cliqued.env"
fi
systemd-sysusers ${root:+"--root=$root"} clique.conf
systemctl ${root:+"--root=$root"} enable cliqued.service
if [ -z "$root" ]; then
    systemctl daemon-reload
    systemctl restart cliqued.service
fi
