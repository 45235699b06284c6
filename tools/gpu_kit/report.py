"""The report, which is written again at each result so that it is never far behind."""

import collections
import time

# Of a failure's text, the start and the end are kept.
TEXT_LIMIT = 8000
SIMULATED = "**The device is simulated. The figures mean nothing, and no target is judged.**"
METHOD = """\
## Method

- A figure is the median of its rounds, with their range and number.
- *A copy* moves as many bytes as the state between the device and a pinned buffer of up to 1 GiB.
  *The limit* is the slower of that and the best mode of raw I/O.
- Blocking saves are synced. Before a load the files are dropped from the page cache, which /dev/shm
  does not allow, and the state is overwritten. Its values are checked afterwards.
- *Lost* is the time from a background save's call to the end of the step in which it is whole, less
  that of as many steps with no save. Each step's forward and backward last 1.5 copies, in large
  kernels or in the launches of tiny ones. Noise can make it negative.
"""


class Report:
    def __init__(self, file, is_simulated):
        self.file, self._is_simulated = file, is_simulated
        self._sections, self._started, self._is_finished = [], time.monotonic(), False
        self.write()

    def section(self, title):
        print(f"\n== {title}, at {time.monotonic() - self._started:.0f} s", flush=True)
        self._sections.append(Section(title, self.write))
        return self._sections[-1]

    def finish(self):
        self._is_finished = True
        self.write()

    def problems(self):
        found = [
            f"{part.title}: {problem}" for part in self._sections for problem in part.problems()
        ]
        return found if self._is_finished else ["The run has not finished", *found]

    def summary(self):
        problems, seconds = self.problems(), time.monotonic() - self._started
        verdict = f"**{'FAILED' if problems else 'Passed'}**, after {seconds:.0f} s."
        caveats = [f"{part.title}: {text}" for part in self._sections for text in part.caveats]
        lines = [f"- {problem}" for problem in problems] + [f"- Note. {text}" for text in caveats]
        return "\n".join([verdict, "", *lines]).strip()

    def write(self):
        cards = (part.facts["Card"] for part in self._sections if "Card" in part.facts)
        blocks = [f"# dcpfast on {next(cards, 'an unknown device')}", self.summary()]
        blocks += [SIMULATED] if self._is_simulated else []
        # The list of tests is long, so the figures come before it.
        for part in sorted(self._sections, key=lambda part: bool(part.tests)):
            blocks += part.blocks()
        draft = self.file.with_suffix(".tmp")
        draft.write_text("\n\n".join([*blocks, METHOD]), "utf-8", "replace")
        draft.replace(self.file)


class Section:
    def __init__(self, title, on_change):
        self.title, self._on_change = title, on_change
        self.facts, self.tests, self.caveats = {}, {}, []
        self._figures, self._failures, self._notes = {}, {}, []

    def add(self, record):
        match record:
            case {"fact": [name, value]}:
                self.facts[name] = value
            case {"figure": cells}:
                self._figures[cells[0]] = cells
            case {"note": text}:
                self._notes.append(text)
            case {"caveat": text}:
                self._notes.append(f"**{text}**")
                self.caveats.append(text)
            case {"failure": name, "text": text}:
                self._failures[f"{name} failed"] = text
            case {"test": name, "outcome": outcome, "text": text}:
                self.tests[name] = outcome, text
                if outcome == "failed":
                    self._failures[f"{name} failed"] = text
        self._on_change()

    def fail(self, what, text):
        self._failures[what] = text
        self._on_change()

    def end(self, ending):
        if ending.problem:
            self.fail(f"The process {ending.problem}", ending.output)

    def finished_tests(self):
        return {name: outcome for name, (outcome, _) in self.tests.items() if outcome != "not run"}

    def problems(self):
        yield from self._failures
        if unrun := len(self.tests) - len(self.finished_tests()):
            yield f"{unrun} not run"
        for name, value, ratio, target, verdict in self._figures.values():
            if verdict == "MISSED":
                yield f"{name}: {ratio or value}, and the target is: {target}"

    def blocks(self):
        yield f"## {self.title}"
        yield from self._notes
        if self.facts:
            yield _table(["", ""], self.facts.items())
        if self._figures:
            yield _table(["Measure", "Figure", "Ratio", "Target", ""], self._figures.values())
        if self.tests:
            counts = collections.Counter(outcome for outcome, _ in self.tests.values())
            yield ", ".join(f"{count} {outcome}" for outcome, count in counts.items()) + "."
            rows = [
                (f"`{name}`", f"{outcome}: {text}" if text and outcome != "failed" else outcome)
                for name, (outcome, text) in self.tests.items()
            ]
            yield _table(["Test", "Outcome"], rows)
        for what, text in self._failures.items():
            yield f"### {what}"
            if len(text) > TEXT_LIMIT:
                text = f"{text[: TEXT_LIMIT // 2]}\n[...]\n{text[-TEXT_LIMIT // 2 :]}"
            if text:
                yield f"````text\n{text.strip()}\n````"


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)
