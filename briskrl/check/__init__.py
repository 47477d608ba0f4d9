"""Is a fast mode of an edited script right?"""
