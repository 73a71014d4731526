"""`python -m aiocoll`, the same as the `aiocoll` command."""

from aiocoll.cli import main

if __name__ == "__main__":
    main(prog_name="aiocoll")
