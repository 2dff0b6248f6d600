"""`python -m hilt` is the `hilt` command."""

import sys

from hilt._cli import main

sys.exit(main())
