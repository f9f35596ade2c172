"""Lets a program and its children see their own writes, and nobody else.

These modules load in every Python process of the program, so they import no framework.
"""
