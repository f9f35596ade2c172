"""Runs a user's script or notebook in a process of its own, harmlessly, and records each step that it would run.

`source` has a *following* for each set of constants and card. That is one *run*, and one more for each other side of a
test. A run starts a *keeper*, which starts a *worker*. The worker enters the `isolation` before it imports a framework,
runs the program once, and then answers with graphs. The keeper stays outside. It checks that the worker's trial writes
changed nothing, serves downloads, bounds the scratch space, and cleans up when the caller goes, however it goes.

`code` compiles the program so that each test, call and loop goes through `helper`. `values` has the stand-ins for
unknown values, `loops` skips rounds, and `absent` goes on without what is missing. `keras_calls` makes stages of `fit`
and its kind; `follower` and `hand_steps` keep the books of steps by hand. `failure`, `usage` and `backstops` find gaps.
"""
