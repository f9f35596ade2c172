"""Bounds on the work that one file can cause. Each is well above what real models need."""

MAX_NODES = 1_000_000  # with functions written out
MAX_NESTING = 24  # subgraphs and function calls inside each other
MAX_GRAPH_BYTES = 256 * 2**20  # of the file, without its weights
MAX_RANK = 64
MAX_FOLDED_ELEMENTS = 2**20  # of one tensor that a shape is computed from
MAX_FOLDED_BYTES = 256 * 2**20  # of all of them
MAX_LOOP_NODES = 40_000  # visited while following irregular loops trip by trip
MAX_SEQUENCE_SHAPES = 1024  # changes of shape along one sequence of tensors
