# Furnishes the box's new namespaces, so that nothing the cluster writes lands outside them.

isolate_files() {
  local hierarchies hierarchy folder setting
  hierarchies=$(cut -d : -f 2 /proc/self/cgroup)
  # First, because mount keeps notes in /run.
  mount --no-mtab -t tmpfs tmpfs /run
  mount -t proc proc /proc
  umount --lazy /sys
  mount -t sysfs sysfs /sys
  # Mounted from inside the cgroup namespace, each hierarchy has the box's cgroup as its root.
  mount -t tmpfs tmpfs /sys/fs/cgroup
  for hierarchy in $hierarchies; do
    mkdir "/sys/fs/cgroup/${hierarchy#name=}"
    mount -t cgroup -o "${hierarchy/name=/none,name=}" cgroup "/sys/fs/cgroup/${hierarchy#name=}"
  done

  for folder in /var/{cache,lib,log}; do
    mkdir -p "$state$folder"
    mount --bind "$state$folder" "$folder"
  done

  # The kubelet sets these, and they are machine-wide.
  for setting in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}; do
    cat "/proc/sys/$setting" >"/run/${setting##*/}"
    mount --bind "/run/${setting##*/}" "/proc/sys/$setting"
  done
  mount --make-rshared /
}

make_network() {
  echo node >/proc/sys/kernel/hostname
  ip link set lo up
  # Without an address of its own, a bridge changes it as pods come and go.
  ip link add cni0 address 02:00:00:00:00:01 type bridge
  ip address add "$address/24" dev cni0
  ip link set cni0 up
  ip route add "$services" dev cni0
  echo 1 >/proc/sys/net/ipv4/ip_forward
  echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables
}
