# The box's cgroups: one in each v1 hierarchy, beneath the caller's so that the caller's limits hold.
# $state/cgroups lists them.

make_cgroups() {
  local controllers path group
  while IFS=: read -r _ controllers path; do
    group=/sys/fs/cgroup/${controllers#name=}${path%/}/${state##*/}
    if [ -n "$controllers" ]; then
      echo "$group" >>"$state/cgroups"
      make_cgroup "$group"
      make_cgroup "$group/kubelet"
    fi
  done </proc/self/cgroup
}

make_cgroup() {
  mkdir "$1" || fail "this needs to make cgroups. Use kind instead."
  # A new cpuset is empty, and no process can join it.
  if [ -f "$1/cpuset.cpus" ]; then
    cat "$1/../cpuset.cpus" >"$1/cpuset.cpus"
    cat "$1/../cpuset.mems" >"$1/cpuset.mems"
  fi
}

join_cgroups() {
  local group
  while read -r group; do
    echo "$BASHPID" >"$group/cgroup.procs"
  done <"$state/cgroups"
}

# Kills what is in the box. Going by cgroup cannot hit a stranger that has inherited a process id.
remove_cgroups() {
  local group deadline=$((SECONDS + 60))
  [ -f "$state/cgroups" ] || return 0
  while read -r group; do
    while [ -d "$group" ]; do
      ((SECONDS < deadline)) || fail "could not remove $group"
      xargs --no-run-if-empty kill -KILL <"$group/cgroup.procs" 2>/dev/null || true
      find "$group" -depth -type d -delete 2>/dev/null || sleep 0.1
    done
  done <"$state/cgroups"
}
