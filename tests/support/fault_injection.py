"""A custom method: NEL with the fault named in the file $FAULT_DIRECTORY/SEED, which is injected once."""

import os
import signal
import time
from pathlib import Path

from sfda.methods import nel
from sfda.methods.base import Method


def adapt_with_fault(model, images, settings, run):
    fault_file, original_observer = Path(os.environ["FAULT_DIRECTORY"], str(run.seed)), run.observer

    def inject_fault(epoch):
        original_observer(epoch)
        if (epoch.stage, epoch.number) == ("final", 2) and fault_file.exists():
            fault_type = fault_file.read_text()
            fault_file.unlink()
            if fault_type == "raise":
                raise RuntimeError("injected fault")
            if fault_type == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            fault_file.with_suffix(".hanging").write_text(os.environ.get("SLURM_JOB_ID", "local"))
            time.sleep(170)

    run.observer = inject_fault
    return nel.adapt(model, images, settings, run)


METHOD = Method(nel.Nel, nel.METHOD.recipes, adapt_with_fault)
