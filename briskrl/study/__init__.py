"""What does it learn, over many seeds?"""
