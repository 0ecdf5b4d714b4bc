import sys

from lazyckpt.cli import main

sys.exit(main())
