"""usage: python -m harness.faults FOLDER SEED SECONDS, in new user, network and mount namespaces"""

import os
import sys
import traceback
from pathlib import Path

from harness.faults.run import Run

folder, seed, duration_s = sys.argv[1:]
try:
    Run(Path(folder), int(seed), float(duration_s)).play()
except BaseException:
    traceback.print_exc()
    # An orderly exit would wait for the clients, and they for a cluster that is gone.
    os._exit(1)
