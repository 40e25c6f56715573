#!/bin/sh
# Measures what tuning gains, and how well `compare` tells: sh reports/tuning.sh [FOLDER]
set -eu
out=${1:-reports/reference}/tuning
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export WORKBENCH_TUNING_FILE="$scratch/none.json"

# With an empty cache, so that the search's time includes all of its compiling.
WORKBENCH_CACHE_DIR="$scratch/cache" python - "$out" <<'PYTHON'
import sys

import workbench as wb
from workbench.view.article import Article
from workbench.view.tuning_study import Study

name = "all_reduce_rmsnorm"
study = Study(Article(name, backend="cuda", ranks=[2, 4, 8], tokens=None, hidden=7168), name)
wb.save_results(search := study.tune(), f"{sys.argv[1]}/search.json")
print("Seconds of search, by ranks:", search.groupby("ranks").seconds.sum().round(1).to_dict())
wb.save_results(defaults := study.sweep(False), f"{sys.argv[1]}/defaults.json")
wb.save_results(study.sweep(True), f"{sys.argv[1]}/tuned.json")
wb.save_results(study.slowed(defaults), f"{sys.argv[1]}/slowed.json")
PYTHON

# The same code again, in another process.
WORKBENCH_CACHE_DIR="$scratch/cache" python -m workbench bench all_reduce_rmsnorm --ranks 2,4,8 \
  --tokens 1,2,4,8,16,32,64,128,256,512,1024,2048 --hidden 7168 --contenders workbench \
  --out "$out/again.json" >/dev/null
