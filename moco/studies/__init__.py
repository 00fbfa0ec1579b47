"""Many runs, or one under other conditions: sweeps, scores and reports."""
