import sys

from minimr.cli import main

sys.exit(main())
