"""Launcher for a checkout: python cli.py --help"""

from compress.commands import main

if __name__ == "__main__":
    main()
