"""Runs the `localecb` command as `python -m localecb_jobs`."""

import sys

from localecb_jobs.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
