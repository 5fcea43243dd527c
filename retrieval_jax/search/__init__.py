"""The search pipeline, which galleries, the server, evaluation and simulation all call."""
