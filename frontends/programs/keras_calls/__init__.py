"""Stands in for the calls of Keras and KerasHub in a program. It is loaded only if the program imports Keras."""
