"""Race detection: perturbation points, the choice among them, and shrinking a failure."""
