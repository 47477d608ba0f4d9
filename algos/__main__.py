"""python -m briskrl COMMAND"""

from briskrl.bench.__main__ import main

if __name__ == "__main__":
    main()
