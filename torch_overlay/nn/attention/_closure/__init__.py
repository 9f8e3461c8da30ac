"""Finds what a function reads without calling it, and copies it with other tensors.

bytecode.py summarizes the function's code, once. walk.py follows that summary over the values
that the function holds, and gives the graph of graph.py. rebuild.py copies the paths in that
graph which lead to a replaced tensor, and nothing else.
"""
