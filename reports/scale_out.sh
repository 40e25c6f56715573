#!/bin/sh
# Stores the cost model's errors on the H100 table: sh reports/scale_out.sh TABLE.csv [FOLDER]
set -eu
python - "$1" "${2:-reports/reference}/scale_out/model_errors.json" <<'PYTHON'
import sys
from pathlib import Path

from workbench.bench import model_errors
from workbench.bench.latency_table import read_latencies

source = "H100 SXM tables of ai-dynamo/aiconfigurator, (c) NVIDIA Corporation, Apache-2.0"
summary = model_errors.summarise(read_latencies(sys.argv[1]), source)
model_errors.store(summary, Path(sys.argv[2]))
for name, group in summary["groups"].items():
    print(f"{name}: {group['error']:.1%}, and the naive guess {group['naive_error']:.1%}")
PYTHON
