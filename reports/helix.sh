#!/bin/sh
# Measures the fused Helix merge, and the channels: sh reports/helix.sh [FOLDER]
set -eu
out=${1:-reports/reference}
bench="python -m workbench bench"
method="--streams per-rank --calls 60 --samples 11"
grid="--ranks 2,4,8 --dim 128,512 --entries 1,2,4,8,16,32,64,128,256,512,1024,2048,4096"

$bench helix_reduce $grid $method --contenders workbench,workbench/unfused,flashinfer/then-merge \
  --out "$out/helix_reduce.json"
$bench helix_all_to_all --ranks 8 --entries 1,16,256,4096 --channels 0,1,2,4,8,16,32 \
  --streams per-rank --calls 20 --samples 5 --contenders workbench --out "$out/helix_channels.json"
