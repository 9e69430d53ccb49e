#!/usr/bin/env bash
# Four nodes on this machine, over mutual TLS. Their files go into the given folder.
set -euo pipefail
here=$(dirname "$0") out=${1:-out/epidemic} names=(north east south west) pids=()
export OMP_NUM_THREADS=1 # the nodes share the cores
mkdir -p "$out" && cp "$here/peers.csv" "$out"

for name in "${names[@]}"; do
  [ -e "$out/$name.key" ] || stanchion epidemic keygen "$name" --output "$out"
done
trap 'kill "${pids[@]}" 2>/dev/null || true' EXIT
for name in "${names[@]}"; do
  stanchion epidemic node "$out/peers.csv" --name "$name" --key "$out/$name.key" \
    --app "$here/digits.py:build" --faulty 1 --rounds 200 --overwrite --output "$out/$name.safetensors" &
  pids+=($!)
done
for pid in "${pids[@]}"; do wait "$pid"; done
trap - EXIT
python "$here/digits.py" "$out"/*.safetensors
