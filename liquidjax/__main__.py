"""`python -m liquidjax`."""

import sys

from liquidjax.cli.main import main

sys.exit(main())
