"""With this folder on PYTHONPATH, a Python process and its workers find the stand-in card that STAND_IN_CARD names."""

import os
import sys
import traceback
from pathlib import Path

if os.environ.get("STAND_IN_CARD"):
    sys.path.append(str(Path(__file__).parents[1]))
    try:
        import stand_in

        stand_in.install()
    except Exception:  # Python would print one line and carry on without the card
        traceback.print_exc()
        os._exit(70)
