"""`python -m tensord` is `tensorctl`."""

import sys

from .cli import main

sys.exit(main())
