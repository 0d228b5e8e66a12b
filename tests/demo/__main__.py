import sys

from tests.demo import main

sys.exit(main.main(sys.argv[1:]))
