"""The races and profiles of benchmark.sh, and the upkeep of the scripts. They stay in the checkout."""
