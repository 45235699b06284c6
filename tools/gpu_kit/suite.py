"""Runs each file of tests in its own process, and starts another after a crash or a hang."""

import collections
import json
import time


def run(folder, device, launcher, report, seconds):
    end = time.monotonic() + seconds
    section = report.section("Tests")
    queue = collections.deque(sorted(folder.rglob("test_*.py")))
    arguments = ["-m", "pytest", "-p", "gpu_kit.plugin", "-p", "pytest_timeout"]
    # A signal cannot interrupt a wait for the device.
    arguments += ["--timeout-method=thread", f"--timeout={seconds / 4:.1f}"]
    arguments += ["-p", "no:cacheprovider", f"--basetemp={launcher.folder / 'tests'}"]
    done = launcher.folder / "done.json"
    while queue:
        file, left = queue.popleft(), end - time.monotonic()
        # However this one ends, each of the others has half of its share.
        limit = left * (1 - len(queue) / (len(queue) + 1) / 2)
        limit = min(limit, seconds / 2) if queue else limit
        done.write_text(json.dumps([*section.finished_tests()]))
        command = [*arguments, str(file), f"--device={device}", f"--done={done}"]
        if _run_file(file, command, launcher, section, limit):
            queue.append(file)
    if "passed" not in section.finished_tests().values():
        section.fail("No test passed", "")


def _run_file(file, command, launcher, section, limit):
    """Returns whether the file has tests left that another process could run."""
    collected, started = [], []

    def on_record(record):
        if "started" in record:
            started.append(record["started"])
        elif "collected" in record:
            collected.extend(record["collected"])
            for test in collected:
                section.add({"test": test, "outcome": "not run", "text": ""})
        else:
            section.add(record)

    ending = launcher.run(command, limit, on_record)
    outcomes = section.finished_tests()
    if started and started[-1] not in outcomes:
        text = f"{ending.output}\nThe process {ending.problem or 'exited with status 0'}."
        section.add({"test": started[-1], "outcome": "failed", "text": text})
        outcomes = section.finished_tests()
    counts = collections.Counter(outcomes.get(test, "not run") for test in collected)
    is_skipped_whole = any(test.endswith(file.name) for test in outcomes)
    if ending.problem and not counts["failed"] and not is_skipped_whole:
        section.fail(f"{file.name} {ending.problem}", ending.output)
    said = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    print(f"{file.name}: {said or ending.problem}; {ending.seconds:.0f} s", flush=True)
    return bool(started and counts["not run"])
