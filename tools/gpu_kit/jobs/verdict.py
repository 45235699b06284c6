"""Judges a job by its ranks' exit statuses and by what they said."""

from .catalog import COMPLETED, FAULTS


def problem_of_first(job, statuses, said):
    if not all(facts.get("met_fault") for facts in said):
        return f"it ended before its fault, with the statuses {statuses}"
    if any(
        "at_fault" in own and own["at_fault"] != own["after_each"][COMPLETED - 1] for own in said
    ):
        return "before any load, it already differed from the run that was left alone"
    status = FAULTS[job.fault].status
    is_as_expected = statuses[-1] != 0 if status is None else set(statuses) == {status}
    return None if is_as_expected else f"the fault ended it with the statuses {statuses}"


def problem_of_resumed(job, statuses, said):
    if any(statuses) or not all("found" in facts for facts in said):
        return f"the resumed run ended with the statuses {statuses}"
    starts, allowed = {facts["start"] for facts in said}, FAULTS[job.fault].resumes_at
    if len(starts) > 1 or not starts <= {*allowed}:
        return f"it resumed at {sorted(starts)}, and not at one of {[*allowed]}"
    for rank, facts in enumerate(said):
        if "loaded" in facts and facts["loaded"] != facts["after_each"][facts["start"] - 1]:
            return f"rank {rank} loaded other bits than the run had at step {facts['start']}"
    if ranks := [rank for rank, facts in enumerate(said) if facts["found"] != facts["expected"]]:
        return f"ranks {ranks} ended on other bits than the run that was left alone"
    return None
