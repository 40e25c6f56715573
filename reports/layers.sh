#!/bin/sh
# Measures the layer kernels and the decode step: sh reports/layers.sh [FOLDER]
set -eu
out=${1:-reports/reference}
sweep="--tokens 1,16,128,1024,16384 --hidden 4096 --contenders workbench,torch.compile,torch"

for name in norm activation softmax rope_write; do
  python -m workbench bench $name $sweep --out "$out/$name.json"
done
python -m workbench bench quantize $sweep --scales token,group --out "$out/quantize.json"
python -m workbench decode-step --ranks 1,2,4 --out "$out/decode_step.json"
