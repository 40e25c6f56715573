"""Checks other projects' kernels on the CPU: python reports/upstream/run.py [WORD ...].

It fetches their wheels into the cache, and writes the verdicts to reports/reference/upstream/.
With words, it runs only the cases whose names hold them all, and prints their findings.
"""

import json
import sys
import time
from typing import Any

import cases

from workbench.checks.verdict import Verdict
from workbench.experiments.peers.wheels import FLASHINFER, SGLANG
from workbench.runtime.files import REFERENCE_RESULTS, write_text

OLD, NEW = FLASHINFER._replace(version="0.6.18"), FLASHINFER
BOTH = ("oneshot", "twoshot")
# A wheel, the kernel's file, its case, the case's options and the rank counts.
CASES = [
    *(
        (wheel, "trtllm_allreduce_fusion.cuh", cases.fusion, [each], (2, 4))
        for wheel in (OLD, NEW)
        for each in BOTH
    ),
    *((wheel, "helixAllToAll.cu", cases.helix, [], (2, 4)) for wheel in (OLD, NEW)),
    *((NEW, "trtllm_mnnvl_allreduce.cuh", cases.mnnvl, [each], (2, 4)) for each in BOTH),
    (NEW, "vllm_custom_all_reduce.cuh", cases.vllm, ["1stage"], (2, 4)),
    (NEW, "vllm_custom_all_reduce.cuh", cases.vllm, ["2stage"], (4,)),
    (NEW, "moe_alltoall_sentinel.cuh", cases.sentinel, [], (2, 4)),
    *(
        (NEW, "quantized_allreduce.py", cases.quantized, [each], (2, 4))
        for each in ("push", "pull")
    ),
    *((SGLANG, "push/kernel.cuh", cases.sglang, [each], (2, 4)) for each in BOTH),
]


def findings(verdict: Verdict) -> list[str]:
    found = [
        f"{race.earlier.line.with_callers()} and {race.later.line.with_callers()}: {race.lacking}"
        for race in verdict.races
    ]
    return found + verdict.problem.splitlines()[:1]


def main(words: list[str]) -> None:
    rows: list[dict[str, Any]] = []
    for wheel, file, case, options, rank_counts in CASES:
        for ranks in rank_counts:
            name = " ".join([str(wheel), file, *options, f"ranks={ranks}"])
            if not all(word in name for word in words):
                continue
            began = time.perf_counter()
            verdict = case(wheel.fetch(), ranks, *options)
            rows.append(
                {
                    "wheel": str(wheel),
                    "kernel": " ".join([file, *options]),
                    "ranks": ranks,
                    "passed": verdict.passed,
                    "schedules": verdict.schedules,
                    "findings": findings(verdict),
                    "notes": sorted({note.pattern for note in verdict.notes}),
                }
            )
            seconds = time.perf_counter() - began
            print(f"{'passed' if verdict else 'FAILED'}  {name}  ({seconds:.0f} s)")
            print(
                verdict if words else "".join(f"    {each}\n" for each in findings(verdict)[:3]),
                end="\n" * bool(words),
                flush=True,
            )
    if not words:
        record = {"version": 1, "topology": "emulated", "rows": rows}
        write_text(
            REFERENCE_RESULTS / "upstream" / "verdicts.json", json.dumps(record, indent=1) + "\n"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
