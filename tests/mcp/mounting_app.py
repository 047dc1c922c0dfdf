"""A fleet whose only tools are a mounted server's, for real worker processes."""

import os
import sys
from pathlib import Path

from toolfleet_workers import Fleet

fleet = Fleet(os.environ["FLEET"])
fleet.mount([sys.executable, Path(__file__).with_name("notes_server.py"), Path(os.environ["FOLDER"], "entries")])
