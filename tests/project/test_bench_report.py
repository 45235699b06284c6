"""The benchmark's table names the fastest peer, and puts the worst ratio first."""

import runpy
from types import SimpleNamespace

from support.manual import ROOT

report = SimpleNamespace(**runpy.run_path(ROOT / "benches/report.py"))


def costs_of(**seconds):
    return {name: SimpleNamespace(seconds=own, extra_mib=16) for name, own in seconds.items()}


def test_rows_come_back_from_their_file_with_the_worst_ratio_first(tmp_path):
    costs = costs_of(dcpfast=2, dcpfast_planners=1, raw=1.5, stock=8, safetensors=6)
    for row in [
        report.Row("alone", "disk", 0.5, {}),
        report.timed("save", "disk", costs, target=3),
        report.timed("save", "disk", costs, against="raw", target=0.9),
        report.limited("load", "disk", 4, "reads", 1.2),
    ]:
        report.append(tmp_path / "rows", row)
    assert report.table(report.read(tmp_path / "rows")).splitlines()[2:] == [
        "| load | disk | 4.00 reads |  | the limit: 1.20 reads | 0.30x | 1x, **missed** |",
        "| save | disk | 2.00 s | 16 MiB | raw: 1.50 s | 0.75x | 0.9x, **missed** |",
        "| save | disk | 2.00 s | 16 MiB | safetensors: 6.00 s | 3.00x | 3x |",
        "| alone | disk | 500 ms |  |  |  |  |",
    ]
