#!/bin/sh
# Measures the collectives, with one launch for all ranks: sh reports/collectives.sh [FOLDER]
set -eu
out=${1:-reports/reference}
bench="python -m workbench bench"
ranks="--ranks 2,4,8"

$bench all_reduce_rmsnorm $ranks --tokens 1 --hidden 7168 --streams one --contenders workbench \
  --out "$out/one_launch.json"

sizes="--bytes 1024,4096,16384,65536,262144,1048576,4194304,16777216,67108864"
for name in all_reduce all_gather all_to_all broadcast; do
  $bench $name $ranks $sizes --contenders workbench,workbench/registered,torch --out "$out/$name.json"
done
$bench reduce_scatter $ranks $sizes --contenders workbench,torch --out "$out/reduce_scatter.json"
