#!/bin/sh
# Measures and draws the README's comparison: sh reports/flashinfer.sh [FOLDER]
set -eu
out=${1:-reports/reference}
bench="python -m workbench bench"
method="--ranks 2,4,8 --streams per-rank --samples 11"

$bench all_reduce_rmsnorm $method --hidden 7168 --tokens 1,2,4,8,16,32,64,128,256,512,1024,2048 \
  --out "$out/all_reduce_rmsnorm.json"
$bench helix_all_to_all $method --calls 60 --contenders workbench,workbench/registered,flashinfer \
  --dim 128,512 --entries 1,2,4,8,16,32,64,128,256,512,1024,2048,4096 \
  --out "$out/helix_all_to_all.json"
$bench moe_exchange $method --model deepseek-v3 --tokens 1,2,4,8,16,32,64,128,256,1024,4096 \
  --out "$out/moe_exchange.json"

python - "$out" <<'PYTHON'
import sys

import workbench as wb
from workbench.view.peer_plot import plot_against_flashinfer

names = {
    "All-reduce + RMSNorm": "all_reduce_rmsnorm",
    "Helix all-to-all": "helix_all_to_all",
    "MoE dispatch + combine": "moe_exchange",
}
tables = {title: wb.load_results(f"{sys.argv[1]}/{name}.json") for title, name in names.items()}
plot_against_flashinfer(tables).savefig(f"{sys.argv[1]}/flashinfer.png", dpi=110)
PYTHON
