import sys

from benchmarks.accuracy.gate import main

sys.exit(main())
