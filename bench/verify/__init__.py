"""Is the fast path right?"""
