#!/bin/sh
# Measures each fused call beside the launches that it replaces: sh reports/fusions.sh [FOLDER]
set -eu
out=${1:-reports/reference}
bench="python -m workbench bench"
method="--model deepseek-v3 --samples 11"

$bench all_reduce_rmsnorm_fp8 $method --ranks 2,8 --tokens 1,4,16,64,1024 \
  --out "$out/all_reduce_rmsnorm_fp8.json"
$bench moe_exchange_rmsnorm $method --ranks 2,8 --tokens 1,4,8,16,64,256 \
  --out "$out/moe_exchange_rmsnorm.json"
$bench moe_gate_route $method --ranks 1,8 --tokens 1,8,16,64,128 --calls 40 \
  --out "$out/moe_gate_route.json"
