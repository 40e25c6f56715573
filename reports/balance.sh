#!/bin/sh
# Measures the load balancer's reference results: sh reports/balance.sh [FOLDER [LOADS UNSEEN CREDIT]]
# With recorded loads (those to plan for, others to run, and a line that names them) it also times
# whole layers: what the balancer adds to a step, and each rank's experts.
set -eu

python - "${1:-reports/reference}" "${2:-}" "${3:-}" "${4:-}" <<'END'
import sys

import workbench as wb

out, loads, unseen, credit = sys.argv[1:]
tokens = [1, 16, 128, 1024, 8192]
for name, ours in (("expert_route", ["workbench/with-statistics"]), ("expert_statistics", [])):
    contenders = ["workbench", *ours, "torch"]
    table = wb.sweep(name, ranks=8, tokens=tokens, contenders=contenders, calls=10, samples=11)
    wb.save_results(table, f"{out}/{name}.json")
if loads:
    from workbench.bench.balance import step_cost
    from workbench.view.balance_study import Study

    wb.save_results(step_cost(), f"{out}/balanced_step.json")
    table = Study(loads, unseen, 32, 9).expert_times(True, credit)
    wb.save_results(table, f"{out}/expert_time.json")
END
