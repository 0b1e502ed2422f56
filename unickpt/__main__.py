import sys

from unickpt.cli.main import main

sys.exit(main())
