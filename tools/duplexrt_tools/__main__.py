import sys

from duplexrt_tools.cli import main

sys.exit(main())
