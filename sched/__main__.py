"""`python -m clsched`."""

from clsched.cli import main

main()
