"""The built-in subcommands. Each one makes a call to the Python API and prints the result."""

# The headings of `retrieval-jax --help`.
DATA_GROUP = "Data"
MODELS_GROUP = "Models"
GALLERIES_GROUP = "Galleries and search"
RUNS_GROUP = "Planning and reports"
