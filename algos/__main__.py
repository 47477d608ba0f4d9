"""python -m briskrl COMMAND"""

from briskrl.command import main

if __name__ == "__main__":
    main()
