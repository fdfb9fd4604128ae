# Writes the cluster's credentials and its parts' settings into the current folder.

# certify NAME OPTION...: makes NAME.key and NAME.crt.
certify() {
  openssl req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 365 \
    -keyout "$1.key" -out "$1.crt" "${@:2}" 2>>logs/openssl
}

write_credentials() {
  local user signed=(-CA ca.crt -CAkey ca.key)
  local names=IP:$address,IP:${services%.*}.1,DNS:kubernetes,DNS:kubernetes.default,DNS:kubernetes.default.svc
  certify ca -subj /CN=ca -addext basicConstraints=critical,CA:true -addext keyUsage=critical,keyCertSign
  certify server -subj /CN=server "${signed[@]}" -addext "subjectAltName=$names,DNS:kubernetes.default.svc.cluster.local"
  certify tokens -subj /CN=tokens
  for user in admin coredns kube-controller-manager kube-proxy kube-scheduler kubelet; do
    certify "$user" -subj "/O=system:masters/CN=$user" "${signed[@]}" -addext extendedKeyUsage=clientAuth
    cat >"$user.kubeconfig" <<END
apiVersion: v1
kind: Config
clusters: [{name: box, cluster: {server: "https://$address:6443", certificate-authority: $PWD/ca.crt}}]
users: [{name: $user, user: {client-certificate: $PWD/$user.crt, client-key: $PWD/$user.key}}]
contexts: [{name: box, context: {cluster: box, user: $user}}]
current-context: box
END
  done
  chmod 600 ./*.kubeconfig
}

write_settings() {
  cat >containerd.toml <<END
version = 2
# These would write to /opt, load kernel modules or use the machine's ZFS pools.
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs", "io.containerd.snapshotter.v1.zfs"]
grpc.address = "$PWD/containerd.sock"

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:test"
restrict_oom_score_adj = true
disable_apparmor = true
cni = { bin_dir = "$tools/root/usr/lib/cni", conf_dir = "$PWD/cni" }
END

  mkdir cni
  cat >cni/bridge.conflist <<END
{"cniVersion": "1.0.0", "name": "box", "plugins": [{
  "type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "subnet": "$pods", "gateway": "$address"}
}]}
END

  cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: $PWD/ca.crt}}
containerRuntimeEndpoint: unix://$PWD/containerd.sock
cgroupDriver: cgroupfs
cgroupRoot: /kubelet
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
clusterDNS: [$address]
clusterDomain: cluster.local
resolvConf: ""
makeIPTablesUtilChains: false
volumePluginDir: /run/volume-plugins
# The disk is shared with the machine, and an image that is collected cannot be pulled again.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 1Mi}
END

  cat >Corefile <<END
cluster.local in-addr.arpa {
  bind $address
  kubernetes cluster.local in-addr.arpa {
    kubeconfig $PWD/coredns.kubeconfig box
  }
}
END
}
