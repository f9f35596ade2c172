"""Shows PyTorch a card that is not there, so that it takes the paths which it would take on one.

Autograd asks the driver for the streams of a CUDA tensor. So to PyTorch's C++, a tensor on our card lies on a meta
device of its own, while Python is told `cuda:0`. The C++ is told so too only while it chooses a kernel or a type.
"""
