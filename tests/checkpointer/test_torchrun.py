"""The example that is killed at random moments, under the real torchrun."""

import logging
import multiprocessing
import os
import re
import sys
from pathlib import Path

import pytest
from support.ranks import DEADLINE
from support.training import OLD_FSDP2
from torch.distributed import run

EXAMPLE = Path(__file__).parents[2] / "examples" / "survive_crashes.py"


def torchrun(folder, wrapper, crashes):
    """Its workers are forked, so that they need not import torch again."""

    def launch():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        sys.stdout = sys.stderr = log.open("a", buffering=1)
        logging.basicConfig(force=True)
        options = f"--standalone --local-addr 127.0.0.1 --nproc-per-node 2 --max-restarts {crashes}"
        script = [str(EXAMPLE), str(folder), "--steps=50", f"--crashes={crashes}"]
        script.append(f"--wrapper={wrapper}")
        run.main([*options.split(), "--run-path", "--start-method=fork", *script])

    log = folder.with_suffix(".log")
    agent = multiprocessing.get_context("fork").Process(target=launch)
    agent.start()
    agent.join(DEADLINE)
    agent.terminate()
    assert agent.exitcode == 0, log.read_text()
    return log.read_text()


@pytest.mark.parametrize("wrapper", ["fsdp2", "fsdp1", "ddp"])
def test_a_run_that_keeps_dying_ends_on_the_same_weights(tmp_path, wrapper):
    if wrapper == "fsdp2" and OLD_FSDP2:
        pytest.skip("this torch cannot train under FSDP2 on the CPU")
    calm, rough = torchrun(tmp_path / "calm", wrapper, 0), torchrun(tmp_path / "rough", wrapper, 3)
    (digest,) = re.findall(r"final weights: \w+", calm)
    assert digest in rough
    assert "after MemoryError" in rough
    starts = [int(step) for step in re.findall(r"starting at step (\d+)", rough)]
    assert len(starts) == 4
    # The exception and the SIGTERM lose no completed step. The SIGKILL may.
    assert 0 == starts[0] < starts[1] < starts[2] <= starts[3], rough
