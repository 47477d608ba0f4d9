"""The speed switches of our scripts, by kind."""

MODES = ("baseline", "compile", "cudagraphs", "compile_env")
IN_A_GRAPH = ("fuse_thin", "transposed", "quick_tanh")  # they do nothing without one
LESSER_SWITCHES = ("lerp", "batched_values", "channels_last", "onednn", "numpy_policy", "async_envs", *IN_A_GRAPH)
