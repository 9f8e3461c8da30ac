import sys

from flexfork.cli import main


sys.exit(main())
