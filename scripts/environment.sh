# Sourced by .ci/run and the scripts, from the repository's root. All that they build or install
# goes under one folder outside the checkout.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/rouse
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$cache/target}
export AWS_EC2_METADATA_DISABLED=true VLLM_NO_USAGE_STATS=1
# The checks and the peers are for the CPU, also on a machine with a GPU.
export ROUSE_DEVICE=${ROUSE_DEVICE:-cpu}

# use_python NAME REQUIREMENTS: puts a virtual environment with those packages on PATH.
use_python() {
  local venv=$cache/venv-$1
  if ! cmp -s "$2" "$venv/requirements.txt"; then
    python3 -m venv --clear "$venv"
    "$venv/bin/pip" install --quiet --requirement "$2"
    cp "$2" "$venv/requirements.txt"
  fi
  PATH=$venv/bin:$PATH
}

# use_node FOLDER: puts the packages that its package-lock.json lists on NODE_PATH, and Node.js from conda-forge on
# PATH if there is none.
use_node() {
  if ! command -v node >/dev/null || ! command -v npm >/dev/null; then
    if [ ! -x "$cache/nodejs/bin/node" ]; then
      micromamba create --yes --quiet --prefix "$cache/nodejs" --override-channels --channel conda-forge nodejs=22
    fi
    PATH=$cache/nodejs/bin:$PATH
  fi
  local folder=$cache/npm
  export NODE_PATH=$folder/node_modules
  if ! cmp -s "$1/package-lock.json" "$folder/installed.json"; then
    rm -rf "$folder"
    mkdir -p "$folder"
    cp "$1"/package{,-lock}.json "$folder"
    npm ci --prefix "$folder" --cache "$folder/cache" --ignore-scripts --no-audit --no-fund --no-update-notifier
    cp "$1/package-lock.json" "$folder/installed.json"
  fi
}

# Unpacks NVIDIA's own builds of NVRTC and cuBLASLt, of CUDA 12 and 13, and names their folder in ROUSE_NVIDIA.
use_nvidia() {
  export ROUSE_NVIDIA=$cache/nvidia
  if ! cmp -s tests/cuda/requirements.txt "$ROUSE_NVIDIA/requirements.txt"; then
    rm -rf "$ROUSE_NVIDIA"
    pip install --quiet --no-deps --no-cache-dir --target "$ROUSE_NVIDIA" --requirement tests/cuda/requirements.txt
    cp tests/cuda/requirements.txt "$ROUSE_NVIDIA"
  fi
}

# use_conda PROGRAM PACKAGE: puts a program from conda-forge on PATH.
use_conda() {
  if [ ! -x "$cache/$1/bin/$1" ]; then
    micromamba create --yes --quiet --prefix "$cache/$1" --override-channels --channel conda-forge "$2"
  fi
  PATH=$PATH:$cache/$1/bin
}

use_minio() { use_conda minio minio-server; }
use_prometheus() { use_conda prometheus prometheus; }

# Installs Debian's Chromium on the machine, unless there is one on PATH.
use_chromium() {
  if ! command -v chromium >/dev/null; then
    apt-get -qq update
    DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends chromium fonts-dejavu-core >/dev/null
  fi
}

# use_debian NAME PACKAGE...: puts the programs of those Debian packages on PATH. They are unpacked
# under $cache/NAME/root, because installing them would add services to the machine and replace
# Docker's containerd.
use_debian() {
  local folder=$cache/$1 package program
  shift
  if [ "$(cat "$folder/packages" 2>/dev/null)" != "$*" ]; then
    rm -rf "$folder"
    mkdir -p "$folder"/{bin,root,apt/lists/partial,apt/archives/partial}
    local apt=(apt-get -qq -o "Dir::Cache=$folder/apt" -o "Dir::State::lists=$folder/apt/lists" -o APT::Sandbox::User=root)
    "${apt[@]}" update
    "${apt[@]}" install --download-only --reinstall --no-install-recommends "$@"
    for package in "$folder"/apt/archives/*.deb; do
      dpkg-deb --extract "$package" "$folder/root"
    done
    local libraries=$folder/root/usr/lib/$(uname -m)-linux-gnu
    for package in "$@"; do
      for program in $(dpkg-deb --fsys-tarfile "$folder/apt/archives/$package"_*.deb | tar -t | sed -nE '/^\.(\/usr)?\/s?bin\/./p'); do
        printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" "$@"\n' \
          "$libraries" "$folder/root/$program" >"$folder/bin/${program##*/}"
        chmod +x "$folder/bin/${program##*/}"
      done
    done
    rm -r "$folder/apt"
    echo "$*" >"$folder/packages"
  fi
  PATH=$folder/bin:$PATH
}

# Puts kubectl, helm and the parts of a cluster from conda-forge on PATH.
use_kubernetes() {
  local prefix=$cache/kubernetes
  local packages=(kubernetes-{client,node,server}=1.34.3 kubernetes-helm=4.2.0 etcd=3.4.16 coredns=1.8.4)
  if [ "$(cat "$prefix/packages" 2>/dev/null)" != "${packages[*]}" ]; then
    rm -rf "$prefix"
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "${packages[@]}"
    echo "${packages[*]}" >"$prefix/packages"
  fi
  PATH=$prefix/bin:$PATH
}

# Defines `buildah` as one that keeps its images under $cache, and has no network to reach a registry by.
use_buildah() {
  use_debian buildah buildah debootstrap golang-github-containers-common
  buildah() {
    unshare --net --mount sh -c '
      for folder in /run /var/cache /var/lib; do mount --no-mtab -t tmpfs tmpfs $folder || exit; done
      printf "[network]\nnetwork_config_dir = \"/run/cni\"\n" >/run/containers.conf
      CONTAINERS_CONF=/run/containers.conf exec buildah "$@"' buildah --root "$cache/images" --storage-driver overlay "$@"
  }
}

# make_debian_tree NAME [FLAG...]: leaves a minimal Debian in $cache/NAME.tar. The flags are debootstrap's.
# `debian:bookworm-slim` is such a tree too, less the same files.
make_debian_tree() {
  local archive=$cache/$1.tar tree=$cache/$1.tree
  [ ! -f "$archive" ] || return 0
  use_buildah
  rm -rf --one-file-system "$tree"
  DEBOOTSTRAP_DIR=$cache/buildah/root/usr/share/debootstrap unshare --mount \
    sh -c 'mount --no-mtab -t tmpfs tmpfs /run && debootstrap --variant=minbase "$@" bookworm "$0"' "$tree" "${@:2}" \
    >"$tree.log" 2>&1 || { tail "$tree.log" >&2 && return 1; }
  rm -rf "$tree"/{usr/share/{doc,info,locale,man},var/cache/apt,var/lib/apt/lists}/*
  tar -C "$tree" --exclude './dev/*' -cf "$archive.partial" .
  mv "$archive.partial" "$archive"
  rm -rf --one-file-system "$tree" "$tree.log"
}

# in_cluster COMMAND...: runs it beside a fresh cluster that has an image of $ROUSE.
in_cluster() {
  scripts/build-image "$ROUSE" "$cache/image.tar"
  scripts/cluster run bash -c 'scripts/cluster load "$0" && "$@"' "$cache/image.tar" "$@"
}
