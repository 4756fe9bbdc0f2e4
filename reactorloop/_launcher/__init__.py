"""`python -m reactorloop`: installs the loop in a program and in each Python that it starts."""
