#!/bin/sh
# Put a Debian 12 that can boot in the directory $1: vmlinuz, initrd.img and disk.img. Needs root.
set -eu
root=$1/root
packages=systemd,systemd-sysv,udev,dbus,dbus-user-session,libpam-systemd,polkitd,sudo,login
packages=$packages,python3-venv,ca-certificates,procps,iproute2,curl,linux-image-cloud-amd64
packages=$packages,redis-server
rm -rf --one-file-system "$root"
# What it mounts goes away with the namespace, even if it is killed.
unshare --mount debootstrap --arch=amd64 --variant=minbase --include=$packages bookworm "$root"

# Each line on the second serial port is a script, and is answered with its status and output.
cat >"$root/usr/local/bin/obey" <<'EOF'
#!/bin/bash
stty raw -echo
echo ready
while read -r script; do
  base64 -d <<<"$script" >/run/script
  bash -e /run/script </dev/null >/run/output 2>&1
  echo "$? $(base64 -w0 /run/output)"
  rm /run/output
done
EOF
chmod +x "$root/usr/local/bin/obey"
cat >"$root/etc/systemd/system/obey.service" <<'EOF'
[Service]
ExecStart=/bin/sh -c 'exec obey </dev/ttyS1 >/dev/ttyS1'
[Install]
WantedBy=multi-user.target
EOF
chroot "$root" systemctl enable obey
echo guest >"$root/etc/hostname"
echo 127.0.0.1 localhost guest >"$root/etc/hosts"

install -m644 "$root"/boot/vmlinuz-* "$1/vmlinuz"
install -m644 "$root"/boot/initrd.img-* "$1/initrd.img"
mkfs.ext4 -qF -d "$root" "$1/disk.part" 3G
chmod 644 "$1/disk.part"
mv "$1/disk.part" "$1/disk.img"
rm -rf --one-file-system "$root"
