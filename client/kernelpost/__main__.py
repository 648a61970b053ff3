"""Runs the command line as `python -m kernelpost`."""

from kernelpost.cli import main

if __name__ == "__main__":
    main()
