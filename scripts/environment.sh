# Sourced by .ci/run and the scripts, from the repository's root. All that they build or install
# goes under one folder outside the checkout.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/rouse
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$cache/target}
export AWS_EC2_METADATA_DISABLED=true VLLM_NO_USAGE_STATS=1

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

# Puts MinIO from conda-forge on PATH.
use_minio() {
  if [ ! -x "$cache/minio/bin/minio" ]; then
    micromamba create --yes --quiet --prefix "$cache/minio" --channel conda-forge minio-server
  fi
  PATH=$PATH:$cache/minio/bin
}
