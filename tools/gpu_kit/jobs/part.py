"""The kit's part that runs the jobs, several at a time, and reports on each."""

import concurrent.futures
import os
import time

CORES_FOR_A_JOB = 3
ON_THE_HOST = "They ran on the CPU over gloo, which says nothing about a card or NCCL."


def run(names, device_type, launcher, report, seconds):
    end = time.monotonic() + seconds
    section = report.section("Jobs")
    if device_type == "cpu":
        section.add({"caveat": ON_THE_HOST})
    for name in names:
        section.add({"test": name, "outcome": "not run", "text": ""})

    def run_one(name):
        # One that hangs must leave time for the others.
        limit = min(end - time.monotonic(), seconds / min(len(names), 2))
        if limit <= 0:
            return {"test": name, "outcome": "not run", "text": ""}, 0
        records = []
        command = ["-m", "gpu_kit.jobs", name, f"--device={device_type}"]
        ending = launcher.run(command, limit, records.append)
        if ending.problem or not records:
            problem = f"its process {ending.problem or 'gave no outcome'}"
            records.append({"test": name, "outcome": "failed", "text": problem})
        if (record := records[-1])["outcome"] == "failed":
            record["text"] += f"\n\n{ending.output}"
        return record, ending.seconds

    at_once = max(len(os.sched_getaffinity(0)) // CORES_FOR_A_JOB, 1)
    with concurrent.futures.ThreadPoolExecutor(at_once) as pool:
        for record, took in pool.map(run_one, names):
            section.add(record)
            print(f"{record['test']}: {record['outcome']}; {took:.0f} s", flush=True)
    if "passed" not in section.finished_tests().values():
        section.fail("No job passed", "")
