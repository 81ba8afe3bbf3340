"""``python -m qd4v``, which is also how torchrun starts a command."""

from qd4v_tools.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
