"""Running the `aiocoll` command as a user does."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
AIOCOLL = [sys.executable, "-m", "aiocoll"]


def aiocoll_command(*args, **options):
    options.setdefault("text", True)
    return subprocess.run([*AIOCOLL, *map(str, args)], capture_output=True, **options)
