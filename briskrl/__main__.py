"""python -m briskrl COMMAND"""

from .command import main

if __name__ == "__main__":
    main()
