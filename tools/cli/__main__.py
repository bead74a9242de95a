import sys

from woodstar.tools.cli import main

sys.exit(main())
