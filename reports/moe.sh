#!/bin/sh
# Measures the MoE gate, skewed routing and a layer's stages: sh reports/moe.sh [FOLDER]
set -eu
out=${1:-reports/reference}
bench="python -m workbench bench"
method="--model deepseek-v3 --streams per-rank --samples 11"

$bench moe_gate $method --ranks 1 --tokens 1,4,16,64,128,256,1024,4096 --calls 40 \
  --out "$out/moe_gate.json"
$bench moe_exchange $method --ranks 8 --tokens 1,4,16,128,1024 --routing uniform,zipf,zipf:1.5,hot \
  --contenders workbench --out "$out/moe_skew.json"
python -c "
import sys, workbench as wb
from workbench.bench.moe_stages import sweep_stages
wb.save_results(sweep_stages('deepseek-v3', routing=['uniform', 'zipf']), sys.argv[1])
" "$out/moe_stages.json"
