"""python -m bench.sync [SCRIPT]: copy the shared foot of SCRIPT (sac by default) to every script in algos/."""

import sys

from bench import scripts

if __name__ == "__main__":
    foot = scripts.find(sys.argv[1] if sys.argv[1:] else "sac").read_text().split(scripts.FOOT)[1]
    for path in (scripts.ROOT / "algos").glob("*_fast.py"):
        path.write_text(path.read_text().split(scripts.FOOT)[0] + scripts.FOOT + foot)
