"""usage: python -m harness.faults DIRECTORY SEED SECONDS ONLY

It must run in new user, network and mount namespaces.
"""

import os
import sys
import traceback
from pathlib import Path

from harness.faults.run import Run

folder, seed, duration_s, only = sys.argv[1:]
try:
    Run(Path(folder), int(seed), float(duration_s), only).play()
except BaseException:
    traceback.print_exc()
    # An orderly exit would wait for the clients, and they for a cluster that is gone.
    os._exit(1)
